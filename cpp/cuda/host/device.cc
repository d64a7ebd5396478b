#include <algorithm>
#include <sstream>

#include "cuda/host/device.h"

namespace jax_attn::cuda {

namespace {

using std::to_string;

// The compute capabilities that can run a family other than the portable one.
std::vector<int> gpus_of(int family) {
  if (family == kSm100) return {100, 103};
  return family == kSm120 ? std::vector{120, 90} : std::vector{90};
}

bool is_for(int family, const Device& device) {
  return family == kSm80 || std::ranges::count(gpus_of(family), device.compute_capability) > 0;
}

// Machine code also runs on the later GPUs of its major version.
bool has_machine_code(const Device& device) {
  return std::ranges::any_of(device.build->architectures, [&](int built) {
    return built / 10 == device.compute_capability / 10 && built <= device.compute_capability;
  });
}

std::string dotted(int capability) {
  return to_string(capability / 10) + "." + to_string(capability % 10);
}

template <class Name>
std::string joined(const std::vector<int>& numbers, const char* separator, Name name) {
  std::string text;
  for (const int number : numbers) text += (text.empty() ? "" : separator) + name(number);
  return text;
}

std::string the_choice(int chosen) { return "JAX_ATTN_KERNELS is 'sm" + to_string(chosen) + "'"; }

std::string refusal_of(int family, const Device& device) {
  const Build& build = *device.build;
  const auto the_gpu = [&] { return ", and the GPU has " + dotted(device.compute_capability); };
  if (std::ranges::count(kFamilies, family) == 0) return "this version has no such kernels";
  if (build.architectures.empty()) {
    return "this build has no CUDA kernels (reinstall it with JAX_ATTN_PLATFORM=cuda)";
  }
  if (device.compute_capability < kSm80) {
    return "the kernels need compute capability 8.0 or later" + the_gpu();
  }
  if (!is_for(family, device)) {
    return "those kernels need compute capability " + joined(gpus_of(family), " or ", dotted) +
           the_gpu();
  }
  if (has_machine_code(device) || (family == kSm80 && build.has_ptx)) return {};
  return "this build has kernels for " +
         joined(build.architectures, ", ", [](int built) { return "sm_" + to_string(built); }) +
         the_gpu() + " (reinstall it with JAX_ATTN_ARCHS=" + to_string(device.compute_capability) +
         ")";
}

}  // namespace

Build Build::parse(const std::string& names) {
  Build build;
  std::istringstream words(names);
  for (std::string name; words >> name;) {
    name == "ptx" ? void(build.has_ptx = true) : build.architectures.push_back(std::stoi(name));
  }
  return build;
}

Device Device::like(int compute_capability, int multiprocessors, const Build& build) {
  constexpr int64_t kL2Bytes = 50 << 20;  // which orders the work, but changes no kernel
  const bool is_large = kSm90 <= compute_capability && compute_capability < kSm120;
  const bool is_medium = compute_capability == 80 || compute_capability == 87;
  return {compute_capability, multiprocessors, kL2Bytes,
          (is_large    ? 227
           : is_medium ? 163
                       : 99) *
              1024,
          &build};
}

std::string device_refusal(const Device& device, int chosen) {
  const std::string reason = refusal_of(chosen == kNoneChosen ? kSm80 : chosen, device);
  return reason.empty() || chosen == kNoneChosen ? reason : the_choice(chosen) + ", but " + reason;
}

bool runs(Family family, const Device& device, int chosen) {
  if (family == kSm80 || family == chosen) return true;
  return family == kSm90 && chosen == kNoneChosen && device.compute_capability == kSm90 &&
         has_machine_code(device);
}

std::string why_not(Family family, const Device& device, int chosen) {
  const std::string name = "sm" + to_string(family);
  if (family == opt_in_family(device)) {
    return "the kernel for this GPU has not yet run on one; to use it, run `python -m jax_attn "
           "check` and set JAX_ATTN_KERNELS=" +
           name;
  }
  const std::string start = "that takes the " + name + " kernels, and ";
  if (!is_for(family, device)) {
    return start + "the GPU has compute capability " + dotted(device.compute_capability);
  }
  if (chosen != kNoneChosen) return start + the_choice(chosen);
  return start + "this build lacks them (reinstall it with JAX_ATTN_ARCHS=" + to_string(family) +
         ")";
}

Family opt_in_family(const Device& device) {
  if (is_for(kSm100, device)) return kSm100;
  return device.compute_capability == kSm120 ? kSm120 : kNoneChosen;
}

}  // namespace jax_attn::cuda
