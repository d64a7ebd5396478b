// The quantiser of activations alone, whose bytes a whole call keeps in its workspace.

#include <vector>

#include "cuda/host/launchers/swiglu.h"
#include "cuda/host/runtime.h"
#include "machine/device.h"

using namespace jax_attn;

// With x = -1 and scale = -1, a row's activations are its shift, to the sign of a zero.
extern "C" [[gnu::visibility("default")]] void quantise_in_blocks(
    WeightFormat format, int rows, int channels, const BFloat16* activations, const float* gain,
    void* workspace, int64_t workspace_bytes, int64_t* offset_of_scales) {
  constexpr uint16_t kOne = 0x3f80, kMinusOne = 0xbf80;
  const std::vector<uint16_t> ones(channels, kOne), minus_ones(rows * channels, kMinusOne);
  std::vector<int32_t> index(rows);
  for (int row = 0; row < rows; ++row) index[row] = row;

  sim::DeviceCall device;
  device.add_input("ones", ones.data(), ones.size() * sizeof kOne);
  device.add_input("minus ones", minus_ones.data(), minus_ones.size() * sizeof kOne);
  device.add_input("index", index.data(), index.size() * sizeof(int32_t));
  device.add_input("activations", activations, minus_ones.size() * sizeof kOne);
  device.add_input("gain", gain, sizeof *gain);
  device.add_output("workspace", workspace, workspace_bytes);

  const SwigluCall call{.rows = rows,
                        .channels = channels,
                        .x = reinterpret_cast<const BFloat16*>(minus_ones.data()),
                        .norm_weight = {ones.data(), ElementType::kBFloat16},
                        .index = index.data(),
                        .table_rows = rows,
                        .scale = {minus_ones.data(), ElementType::kBFloat16},
                        .shift = {activations, ElementType::kBFloat16},
                        .format = format};
  cuda::DeviceStream stream(nullptr, 0);
  cuda::Context context{stream.device(), cuda::kSm100, &stream, {workspace, workspace_bytes}};
  const sm100::ScaledActivations result =
      format == WeightFormat::kMxFloat8 ? cuda::activate_in_blocks<MxFloat8>(call, gain, context)
                                        : cuda::activate_in_blocks<NvFloat4>(call, gain, context);
  *offset_of_scales = reinterpret_cast<uint8_t*>(result.scales) - result.values;
}
