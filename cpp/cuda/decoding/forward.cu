// The decoding kernel's launch: how many teams there are, and the passes around them.
#include <stdexcept>

#include "cuda/decoding/attention.h"
#include "cuda/decoding/block.h"
#include "cuda/passes/merge.h"
#include "cuda/passes/tile_lists.h"

namespace jax_attn::decoding {

template <class Tiles>
__global__ void __launch_bounds__(Tiles::kMostBlockCrews* Tiles::kThreads,
                                  Tiles::kResidentCrews / Tiles::kMostBlockCrews)
    decoding_kernel(const __grid_constant__ Params params) {
  static_assert(sizeof(CrewStorage<Tiles>) <= sm80::kSmallSharedBytes, "a crew fits every GPU");
  ptx::let_next_kernel_start();
  run_block<Tiles>(params);
}

namespace {

struct Staffing {
  int teams;
  int block_crews;
};

// Enough to fill the device once, as a second wave would begin with an idle memory. Blocks are as
// large as they can be without leaving much of it empty.
template <class Tiles>
Staffing staff(const Problem& problem, const Jobs& jobs, const cuda::Device& device) {
  const auto with = [&](int crews) {
    const int fitting = device.resident_blocks(crews * sizeof(CrewStorage<Tiles>));
    const int blocks = device.multiprocessors * lesser(Tiles::kResidentCrews / crews, fitting);
    const int64_t teams = blocks * crews / problem.key_heads;
    return Staffing{int(lesser(teams, KeySplit::most_teams(problem, jobs))), crews};
  };
  const int most_teams = with(1).teams;
  for (int crews = Tiles::kMostBlockCrews; crews > 1; --crews) {
    const Staffing candidate = with(crews);
    const int64_t blocks = int64_t{candidate.teams} * problem.key_heads / crews;
    if (problem.key_heads % crews == 0 && 4 * candidate.teams >= 3 * most_teams &&
        4 * blocks >= 3 * device.multiprocessors) {
      return candidate;
    }
  }
  return {greater(most_teams, 1), 1};
}

template <class Tiles>
bool try_launch(const Problem& problem, const ForwardBuffers& buffers,
                cuda::LaunchContext context) {
  gpu::Workspace& workspace = context.workspace;
  SplitJobs split{Jobs::of(problem, Tiles::kRows), problem.key_heads};
  Jobs& jobs = split.jobs;
  constexpr int kJobWords = (sizeof(Interval) + sizeof(int)) / sizeof(int);  // besides its list
  const int64_t table_words = jobs.count * (int64_t{jobs.list_size} + kJobWords);
  const int64_t team_words = split.partial_rows(1) * PartialResults::row_words(problem);
  const auto [wanted_teams, crews] = staff<Tiles>(problem, jobs, context.device);
  const int teams = lesser<int64_t>(
      wanted_teams, (workspace.words_left(/*pieces=*/5) - table_words) / team_words);
  if (teams < (problem.pages ? 1 : ceil_div(wanted_teams, 2))) return false;

  split.teams = workspace.take<Interval>(jobs.count);
  const PartialResults partials = gpu::take_partials(workspace, problem, split.partial_rows(teams));
  if (problem.has_pattern()) {
    jobs.tile_counts = workspace.take<int>(jobs.count);
    jobs.tile_lists = workspace.take<int>(int64_t{jobs.count} * jobs.list_size);
    cuda::list_tiles(problem, jobs, context.stream);
  }
  cuda::launch(
      "the decoding kernel", decoding_kernel<Tiles>,
      {teams * problem.key_heads / crews, crews * Tiles::kThreads,
       crews * int{sizeof(CrewStorage<Tiles>)}},
      context.stream,
      Params{problem, buffers, split, partials, teams, crews, ceil_div(jobs.count, kRuns)});
  if (teams > 1) {
    const auto shape = gpu::MergeShape::of(teams / jobs.count, problem.value_head_size);
    cuda::merge_parts<SplitJobs>({problem, buffers, partials, split, shape}, context.stream);
  }
  return true;
}

}  // namespace

bool try_forward(const Problem& problem, const ForwardBuffers& buffers,
                 cuda::LaunchContext context) {
  if (!suits_decoding(problem)) return false;
  bool is_launched = false;
  with_tiles(problem, [&]<class Tiles>(Tiles) {
    is_launched = try_launch<Tiles>(problem, buffers, context);
  });
  if (!is_launched && problem.pages) throw std::invalid_argument("the workspace is too small");
  return is_launched;
}

}  // namespace jax_attn::decoding
