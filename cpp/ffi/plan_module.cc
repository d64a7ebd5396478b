// jax_attn._plan: the plans of all back ends. Every build has it, as any machine may lower for any.

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <functional>

#include "core/decoding.h"
#include "core/program.h"
#include "cpu/plan.h"
#include "cuda/host/plan.h"
#include "cuda/host/source.h"
#include "ffi/append_call.h"
#include "ffi/described_call.h"
#include "ffi/rocm_handler.h"
#include "ffi/swiglu_call.h"

namespace jax_attn::ffi {

namespace {

namespace nb = nanobind;

struct ListedPlan : Plan {
  std::vector<std::string> launches = {};  // every kernel in its order, by its full name
  std::vector<std::string> sources = {};   // of those among them that are compiled for the call
};

// From objects that have a dtype and a shape, and from NumPy scalars and vectors.
void describe(DescribedCall* self, nb::list operands, nb::list results, nb::dict attributes) {
  const auto dtype_of = [](nb::handle x) {
    return nb::cast<std::string>(x.attr("dtype").attr("name"));
  };
  const auto types_of = [&](nb::list arrays) {
    std::vector<ArrayType> types;
    for (nb::handle x : arrays)
      types.push_back({dtype_of(x), nb::cast<std::vector<int64_t>>(x.attr("shape"))});
    return types;
  };
  std::map<std::string, Attribute> values;
  for (const auto [name, x] : attributes) {
    const nb::bytes bytes(x.attr("tobytes")());
    values[nb::cast<std::string>(name)] = {
        dtype_of(x), {bytes.c_str(), bytes.size()}, nb::cast<int>(x.attr("ndim")) > 0};
  }
  new (self) DescribedCall(types_of(operands), types_of(results), values);
}

// Calls `plan(decoded call)`. A call that is malformed raises ValueError.
template <class Planner>
Plan plan_attention(const std::string& operation, const DescribedCall& call, Planner plan) {
  const auto unless_too_large = [&](const auto& decoded) {
    try {
      return plan(decoded);
    } catch (const std::invalid_argument& error) {
      return Plan::refused(error.what());
    }
  };
  if (operation == "forward") return unless_too_large(decode_forward(call.call()));
  if (operation == "backward") return unless_too_large(decode_backward(call.call()));
  if (operation == "tangent") return unless_too_large(decode_tangent(call.call()));
  return Plan::refused("only NVIDIA GPUs have kernels for " + operation);
}

struct CpuDevice {
  ListedPlan plan(const std::string& operation, const DescribedCall& call) const {
    if (operation == "append") return decode_append(call.call()), ListedPlan{{"cpu"}};
    return {plan_attention(operation, call,
                           [](const auto& own) { return cpu::plan(own.problem, own.buffers); })};
  }
};

struct CudaDevice {
  int compute_capability;
  int multiprocessors;
  cuda::Build build;

  cuda::Device get() const {
    return cuda::Device::like(compute_capability, multiprocessors, build);
  }

  ListedPlan plan(const std::string& operation, const DescribedCall& call) const {
    cuda::DryStream stream;
    const auto context = [&](int family) {
      return cuda::Context{get(), family, &stream, gpu::Workspace::unlimited()};
    };
    const auto swiglu = [&](const DecodedSwiglu& own) {
      return cuda::run(own.call, own.block_scales, context(own.family));
    };
    std::vector<std::string> sources;
    const auto attention = [&](const auto& own) {
      const Plan plan = cuda::run(own.problem, own.buffers, context(own.family));
      for (const std::type_info* kernel : stream.launches) {
        if (cuda::is_per_call(*kernel)) sources.push_back(cuda::source_of(*kernel, own.problem));
      }
      return plan;
    };
    const auto append = [&](const DecodedAppend& own) {
      return cuda::run(own.call, context(own.family));
    };
    ListedPlan listed{operation == "append"         ? append(decode_append(call.call()))
                      : operation == "adaln_swiglu" ? swiglu(decode_swiglu(call.call()))
                                                    : plan_attention(operation, call, attention)};
    for (const std::type_info* kernel : stream.launches)
      listed.launches.push_back(cuda::kernel_name(*kernel));
    listed.sources = std::move(sources);
    return listed;
  }

  std::vector<int> families(int chosen) const {
    std::vector<int> running;
    for (const cuda::Family family : cuda::kFamilies) {
      if (runs(family, get(), chosen)) running.push_back(family);
    }
    return running;
  }
};

struct RocmDevice : rocm::Device {
  using Device::Device;

  ListedPlan plan(const std::string& operation, const DescribedCall& call) const {
    rocm::DryStream stream;
    const rocm::Context context{*this, &stream, gpu::Workspace::unlimited()};
    return {
        plan_attention(operation, call, [&](const auto& own) { return run_on_rocm(own, context); }),
        std::move(stream.launches)};
  }
};

template <class Table, class Name>
nb::tuple names_in(const Table& table, Name name) {
  nb::list names;
  for (const auto& row : table) names.append(std::invoke(name, row));
  return nb::tuple(names);
}

void define(nb::module_& module) {
  module.attr("forward_operands") = names_in(kForwardOperands, std::identity());
  module.attr("backward_operands") = names_in(kBackwardOperands, std::identity());
  module.attr("tangent_operands") = names_in(kTangentOperands, std::identity());
  module.attr("optional_operands") = names_in(kOptionalOperands, &OptionalPart::name);
  module.attr("optional_results") = names_in(kOptionalResults, &OptionalPart::name);
  module.attr("cuda_families") = names_in(cuda::kFamilies, [](int family) { return family; });
  nb::dict multiples;
  for (const auto& [name, format] : {std::pair{"", CacheFormat::kUnquantised},
                                     {"fp8", CacheFormat::kFloat8},
                                     {"int8", CacheFormat::kInt8},
                                     {"nvfp4", CacheFormat::kNvFloat4}}) {
    multiples[name] = Quantisation{format}.head_size_multiple();
  }
  module.attr("gpu_head_size_multiples") = multiples;
  module.attr("max_decoding_queries") = kMaxDecodingQueries;
  module.attr("program_operations") = names_in(kOperations, &Operation::name);
  module.attr("program_version") = Program::kVersion;
  module.attr("max_instructions") = Program::kMaxInstructions;
  module.attr("max_captures") = Function::kMaxCaptures;

  nb::class_<DescribedCall>(module, "Call").def("__init__", describe);
  nb::class_<ListedPlan>(module, "Plan")
      .def_prop_ro("kernel", [](const ListedPlan& plan) { return plan.kernel ? plan.kernel : ""; })
      .def_ro("workspace_bytes", &ListedPlan::workspace_bytes)
      .def_ro("refusal", &ListedPlan::refusal)
      .def_ro("launches", &ListedPlan::launches)
      .def_ro("sources", &ListedPlan::sources);

  nb::class_<CpuDevice>(module, "CpuDevice").def(nb::init<>()).def("plan", &CpuDevice::plan);
  nb::class_<CudaDevice>(module, "CudaDevice")
      .def("__init__",
           [](CudaDevice* self, int capability, int multiprocessors, const std::string& built) {
             new (self) CudaDevice{capability, multiprocessors, cuda::Build::parse(built)};
           })
      .def("plan", &CudaDevice::plan)
      .def("families", &CudaDevice::families)
      .def("refusal",
           [](const CudaDevice& own, int chosen) { return device_refusal(own.get(), chosen); })
      .def("opt_in_family", [](const CudaDevice& own) { return int{opt_in_family(own.get())}; });
  nb::class_<RocmDevice>(module, "RocmDevice")
      .def(nb::init<int, int, int>())
      .def("plan", &RocmDevice::plan);
}

}  // namespace

}  // namespace jax_attn::ffi

NB_MODULE(_plan, module) { jax_attn::ffi::define(module); }
