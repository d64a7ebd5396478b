#include <fstream>
#include <map>
#include <mutex>
#include <typeindex>
#include <unordered_map>

#include "cuda/host/context.h"
#include "cuda/host/images.h"

namespace jax_attn::cuda {

namespace {

namespace fs = std::filesystem;

constexpr int kPtxArchitecture = 80;

struct Target {
  int architecture;
  bool is_ptx;
  bool is_specific;

  static Target named(const std::string& folder) {
    const bool is_ptx = folder == "ptx";
    return {is_ptx ? kPtxArchitecture : std::stoi(folder), is_ptx, folder.ends_with('a')};
  }

  bool runs_on(int capability) const {
    if (is_specific) return architecture == capability;
    return architecture <= capability && (is_ptx || architecture / 10 == capability / 10);
  }

  int preference() const { return is_ptx ? 0 : architecture; }
};

struct Symbol {
  fs::path image;
  Target target;
  std::string mangled;
  int storage_bytes;
};

class KernelsOfDevice {
 public:
  KernelsOfDevice(const fs::path& folder, int compute_capability) {
    for (const fs::path& architecture : fs::directory_iterator(folder)) {
      const Target target = Target::named(architecture.filename());
      if (!target.runs_on(compute_capability)) continue;
      for (const fs::path& file : fs::directory_iterator(architecture)) {
        if (file.extension() == ".txt") read_symbols(file, target);
      }
    }
  }

  const LoadedKernel& load(const std::type_info& kernel) {
    if (const auto found = loaded_.find(kernel); found != loaded_.end()) return found->second;

    const std::string name = kernel_name(kernel);
    if (!symbols_.contains(name)) throw std::logic_error("this build lacks " + name);
    const Symbol& symbol = symbols_.at(name);
    const OutsideCapture outside_capture;
    Module& module = modules_[symbol.image];
    if (!module)
      check(driver().load_module(&module, symbol.image.c_str()),
            "loading " + symbol.image.string());
    FunctionHandle function;
    check(driver().get_function(&function, module, symbol.mangled.c_str()), "loading " + name);
    return loaded_[kernel] = {name, function, symbol.storage_bytes, symbol.target.architecture};
  }

 private:
  // A symbol reads "void entry<Kernel, bytes>(Kernel::Params)"; see device/entry.h.
  void read_symbols(const fs::path& list, Target target) {
    const fs::path image = fs::path(list).replace_extension(target.is_ptx ? ".ptx" : ".cubin");
    std::ifstream lines(list);
    for (std::string mangled; lines >> mangled;) {
      const std::string text = demangled(mangled.c_str());
      const size_t begin = text.find('<') + 1, comma = text.rfind(',', text.find(">("));
      const Symbol symbol{image, target, mangled, std::stoi(text.substr(comma + 1))};
      Symbol& best = symbols_.try_emplace(text.substr(begin, comma - begin), symbol).first->second;
      if (target.preference() > best.target.preference()) best = symbol;
    }
  }

  std::unordered_map<std::string, Symbol> symbols_;  // by the kernel's name
  std::map<fs::path, Module> modules_;
  std::unordered_map<std::type_index, LoadedKernel> loaded_;
};

std::mutex mutex;
fs::path images_folder;
std::map<int, KernelsOfDevice> devices;  // by ordinal

}  // namespace

void use_images_in(const fs::path& folder) {
  const std::lock_guard lock(mutex);
  images_folder = folder;
}

const LoadedKernel& load_kernel(const std::type_info& kernel, int ordinal, int compute_capability) {
  const std::lock_guard lock(mutex);
  return devices.try_emplace(ordinal, images_folder, compute_capability).first->second.load(kernel);
}

}  // namespace jax_attn::cuda
