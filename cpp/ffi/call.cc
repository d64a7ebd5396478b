// The arrays of each attention target, beside those that problem_reader.h reads.

#include "ffi/call.h"

#include "core/bias_gradient.h"
#include "core/key_sample.h"
#include "core/score_hook.h"
#include "ffi/problem_reader.h"

namespace jax_attn::ffi {
namespace {

// The gradient of a pool of selected keys.
float* pool_gradient(ProblemReader& call, const char* name, int channels) {
  const Problem& problem = call.problem;
  return call.result(name).data<float>(DataType::F32,
                                       {problem.pages.count, 1, problem.key_heads, channels});
}

BiasGradient bias_gradient(ProblemReader& call) {
  const Problem& problem = call.problem;
  if (!problem.bias) reject("d_bias needs a bias");
  const NamedBuffer buffer = call.result("d_bias");
  const int parts = buffer.sizes<5>()[0];
  Broadcast shape = problem.bias.shape;
  if (shape.rows == 1) shape.rows = lesser(problem.queries, BiasGradient::kFold);
  if (shape.columns == 1) shape.columns = lesser(problem.keys, BiasGradient::kFold);
  const BiasGradient target{
      buffer.data(buffer.type(), {parts, shape.batch, shape.heads, shape.rows, shape.columns}),
      buffer.element_type(), parts, shape};
  if (BiasGradientTile::count(target) > kMaxPosition ||
      BiasGradientTile::most_terms(problem, target) > kMaxPosition) {
    reject("the gradient of the bias has too many tiles for one call; split the batch");
  }
  return target;
}

Centring centring(ProblemReader& call) {
  const Problem& problem = call.problem;
  Centring own{};
  own.row_sums = call.per_row(call.result("row_sums"));
  const NamedBuffer centres = call.result("centres");
  own.count = centres.sizes<4>()[1];
  if (own.count != problem.queries && own.count < CentreTile::most_centres(problem))
    centres.reject_shape("room for a centre for each query, or for each group that can occur");
  own.centres = call.array(centres, own.layout(problem));
  own.centre_of_query =
      call.result("centre_of_query")
          .data<int32_t>(DataType::S32, {problem.batch, problem.key_heads, problem.queries});
  if (ScoreHook<Interpreted>::is_nonlinear(problem)) {
    own.slope_sums = call.result("slope_sums")
                         .data<SlopeSums>(DataType::F32,
                                          {problem.batch, problem.query_heads, problem.queries, 2});
  }
  return own;
}

void read_capture_gradients(ProblemReader& call, BackwardBuffers& buffers) {
  Problem& problem = call.problem;
  const Program program(problem.score_function.program);
  bool is_wanted[Function::kMaxCaptures] = {};
  for (int i = 0; i < program.header.partials; ++i)
    is_wanted[program.instructions[program.partials[i].load].capture()] = true;
  for (int i = 0; i < Function::kMaxCaptures; ++i) {
    if (!is_wanted[i]) continue;
    const Capture& own = problem.score_function.captures[i];
    buffers.d_captures[i] =
        call.result("a capture's gradient")
            .data<float>(DataType::F32, {problem.batch / own.sharers.value, own.last + 1});
    if (problem.reproducible) problem.features |= kReproducibleCaptures;
  }
}

}  // namespace

Decoded<ForwardBuffers> decode_forward(const Call& raw) {
  ProblemReader call(raw, kForwardOperands, /*is_forward=*/true);
  const Problem& problem = call.problem;
  const ForwardBuffers buffers{
      .query = call.query,
      .key = call.key,
      .value = call.value,
      .out = call.array(call.result("out"), problem.out_layout()),
      .lse = call.per_row(call.result("lse")),
      .lse_remainder = problem.may_be_far() ? call.per_row(call.result("lse_remainder")) : nullptr,
      .max_logits = call.wants("max_logits") ? call.per_row(call.result("max_logits")) : nullptr};
  return call.with(buffers);
}

Decoded<BackwardBuffers> decode_backward(const Call& raw) {
  ProblemReader call(raw, kBackwardOperands, /*is_forward=*/false);
  const Problem& problem = call.problem;
  BackwardBuffers buffers{};
  buffers.query = call.query;
  buffers.key = call.key;
  buffers.value = call.value;
  buffers.out = call.array(call.given("out"), problem.out_layout());
  buffers.lse = call.per_row(call.given("lse"));
  buffers.d_out = call.array(call.given("d_out"), problem.out_layout());
  buffers.d_lse = call.per_row_if_given("d_lse");
  buffers.lse_remainder = call.per_row_if_given("lse_remainder");
  if (problem.may_be_far() != bool(buffers.lse_remainder))
    reject("a bias or a score function must come together with lse_remainder");
  if (problem.score_function) buffers.has_far_rows = call.flag("has_far_rows");
  buffers.gains = call.per_entry("gains");
  if (buffers.gains && problem.element_type != ElementType::kFloat16)
    reject("only float16 has gains");
  buffers.query_gradient_scales = call.per_entry("query_gradient_scales");

  buffers.d_query = call.array(call.result("d_query"), problem.query_layout());
  if (problem.selects_keys) {
    if (problem.features & kQuantisedCache) reject("a quantised cache has no gradient");
    buffers.d_key = pool_gradient(call, "d_key", problem.head_size);
    if (!problem.is_latent())
      buffers.d_value = pool_gradient(call, "d_value", problem.value_head_size);
  } else {
    buffers.d_key = call.array(call.result("d_key"), problem.key_layout());
    buffers.d_value = call.array(call.result("d_value"), problem.value_layout());
  }
  if (call.wants("delta")) buffers.delta = call.per_row(call.result("delta"));
  if (call.wants("d_bias")) buffers.d_bias = bias_gradient(call);
  if (!problem.selects_keys && call.wants("row_sums")) buffers.centring = centring(call);
  if (problem.score_function) read_capture_gradients(call, buffers);
  return call.with(buffers);
}

Decoded<TangentBuffers> decode_tangent(const Call& raw) {
  ProblemReader call(raw, kTangentOperands, /*is_forward=*/false);
  const Problem& problem = call.problem;
  if (problem.is_part) reject("a part of the keys has no tangent of its own");
  call.per_row_if_given("lse_remainder");  // which comes only with features that no kernel claims
  const auto input = [&](const char* name, Layout layout) {
    return call.array(call.given(name), layout);
  };
  const TangentBuffers buffers{
      .query = call.query,
      .key = call.key,
      .value = call.value,
      .lse = call.per_row(call.given("lse")),
      .d_query = input("d_query", problem.query_layout()),
      .d_key = input("d_key", problem.key_layout().with_batch(problem.key_batch)),
      .d_value = input("d_value", problem.value_layout().with_batch(problem.key_batch)),
      .d_out = call.array(call.result("d_out"), problem.out_layout()),
      .d_lse = call.per_row(call.result("d_lse"))};
  return call.with(buffers);
}

void require_aligned_heads(const Problem& problem) {
  const auto require = [](int size, int multiple) {
    if (size % multiple == 0) return;
    reject("on a GPU, head sizes must be multiples of " + std::to_string(multiple) + ", not " +
           std::to_string(size));
  };
  require(problem.head_size, problem.key_quantisation.head_size_multiple());
  require(problem.value_head_size, problem.value_quantisation.head_size_multiple());
}

AnyBuffer decode_workspace(const Call& call, size_t declared) {
  auto buffer = call.results.get<AnyBuffer>(declared);
  if (buffer.has_error()) reject("the workspace result is missing");
  return **buffer;
}

}  // namespace jax_attn::ffi
