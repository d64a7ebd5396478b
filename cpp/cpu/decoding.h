// The CPU decoding kernel. A task takes all key heads, so that it reads the cache front to back.
#pragma once

#include "core/key_split.h"
#include "cpu/interpreter.h"
#include "cpu/kernels.h"
#include "cpu/matrix.h"
#include "cpu/softmax.h"

namespace jax_attn::cpu {
namespace {

// Scores have a tile's keys for rows, and the job's rows for lanes.
template <class Element>
class DecodingPart {
 public:
  DecodingPart(const DecodingCall& call, const JobPart& part)
      : call_(call),
        problem_(call.problem),
        part_(part),
        job_(part.job),
        rows_(job_.live_rows),
        fills_lanes_(2 * rows_ >= kLanes),
        scale_(problem_.scale(job_.sequence.batch)),
        query_(problem_.key_heads * (fills_lanes_ ? problem_.head_size : rows_),
               fills_lanes_ ? rows_ : problem_.head_size),
        out_(problem_.key_heads * rows_, problem_.value_head_size),
        maximum_(problem_.key_heads, rows_),
        sum_(problem_.key_heads, rows_),
        key_(kKeyTile, problem_.head_size),
        value_(kKeyTile, problem_.value_head_size),
        scores_(kKeyTile, rows_) {
    for_each_vector(maximum_, problem_.key_heads, rows_,
                    [](Floats) { return splat(kInitialMaximum); });
  }

  void run() {
    const int heads = problem_.key_heads;
    for (int head = 0; head < heads; ++head) read_queries(head);
    for (int step = part_.steps.begin; step < part_.steps.end; ++step) {
      const KeyTile tile = locate(step), next = locate(lesser(step + 1, part_.steps.end - 1));
      const Interval keys = Interval::of_size(tile.first, kKeyTile).intersect(job_.keys);
      const int64_t first_row = tile.stored_row + keys.begin - tile.first;
      for (int head = 0; head < heads; ++head) {
        const auto read = [&](const void* array, int channels, View target) {
          const Element* const own = static_cast<const Element*>(array) + int64_t{head} * channels;
          read_rows(own, first_row, next.stored_row, keys.size(), channels, target);
        };
        read(call_.buffers.key, problem_.head_size, key_);
        read(call_.buffers.value, problem_.value_head_size, value_);
        attend(head, keys);
      }
    }
    for (int head = 0; head < heads; ++head) {
      for (int row = 0; row < job_.rows.size(); ++row) store_row(head, row);
    }
  }

 private:
  // Of one key head and one tile of keys, as a Tile of core/score_hook.h.
  struct Scores {
    const Problem& problem;
    const DecodingPart& part;
    int head;
    Interval keys;

    template <class Visit>
    void for_each_score(View scores, Visit visit) const {
      for (int row = 0; row < part.rows_; ++row) {
        const GroupRow own = part.group_row(head, row);
        for (int key = keys.begin; key < keys.end; ++key) {
          visit(*scores.at(key - keys.begin, row),
                ScoreIndex{part.job_.sequence.batch, own.head, own.query, key});
        }
      }
    }

    template <bool>
    void tanh(View scores, float slope) const {
      take_tanh(scores, keys.size(), part.rows_, slope);
    }

    template <class>
    void apply_function(View scores, float factor) const {
      const auto lane_at = [&](int row) {
        const GroupRow own = part.group_row(head, row);
        return Interpreter::Lane{own.head, own.query};
      };
      Interpreter(problem.score_function, part.job_.sequence.batch, 0, Side::kQueries, part.rows_,
                  lane_at)
          .apply(scores, keys, factor);
    }

    void add_bias(View scores, float factor) const {
      const Broadcast shape = problem.bias.shape;
      with_element(problem.bias.type, [&]<class Stored>(Stored) {
        const Stored* const bias = static_cast<const Stored*>(problem.bias.data);
        for_each_score(scores, [&](float& score, ScoreIndex at) {
          const int64_t row = GroupRow{at.query, at.head}.bias_offset(problem, part.job_);
          score = score * factor + widen(bias[row + at.key * shape.column_stride()]);
        });
      });
    }
  };

  KeyTile locate(int step) const {
    return job_.locate(problem_, step, job_.look_up(problem_, step));
  }

  GroupRow group_row(int head, int row) const {
    return call_.split.jobs.row(head, job_.rows.begin + row);
  }

  // (rows, channels), stored as the product of the scores wants them.
  View queries_of(int head) const {
    return fills_lanes_ ? query_.from(head * problem_.head_size).transposed()
                        : query_.from(head * rows_);
  }

  void read_queries(int head) {
    for (int row = 0; row < rows_; ++row) {
      const GroupRow own = group_row(head, row);
      SequenceHeads<Element>{problem_, job_.sequence, own.head}
          .like_query(call_.buffers.query)
          .read(Interval::of_size(own.query, 1), queries_of(head).from(row));
    }
  }

  // The next tile may lie on another page, where no hardware prefetcher would look.
  void read_rows(const Element* head, int64_t first_row, int64_t next_row, int rows, int channels,
                 View target) const {
    constexpr int kLineElements = 64 / sizeof(Element);
    const int64_t stride = int64_t{problem_.key_heads} * channels;
    for (int row = 0; row < rows; ++row) {
      const Element* const upcoming = head + (next_row + row) * stride;
      for (int i = 0; i < channels; i += kLineElements) __builtin_prefetch(upcoming + i, 0, 2);
      const Element* const source = head + (first_row + row) * stride;
      float* const floats = target.at(row, 0);
      for (int i = 0; i < channels; ++i) floats[i] = widen(source[i]);
    }
  }

  void attend(int head, Interval keys) {
    if (fills_lanes_) {
      multiply<Into::kOverwrite>(scores_, key_, queries_of(head).transposed(),
                                 {keys.size(), rows_, problem_.head_size});
    } else {
      multiply_rows(scores_, key_, queries_of(head), {keys.size(), rows_, problem_.head_size});
    }
    make_logits(Scores{problem_, *this, head, keys}, scores_, keys.size(), rows_, scale_);
    hide(head, keys);

    const View out = out_.from(head * rows_);
    absorb_into_rows(scores_, {rows_, problem_.value_head_size, keys.size()}, maximum_.at(head, 0),
                     sum_.at(head, 0), out);
    if (problem_.dropout) drop_weights(head, keys);
    multiply<Into::kAccumulate>(out, scores_.transposed(), value_,
                                {rows_, problem_.value_head_size, keys.size()});
  }

  void hide(int head, Interval keys) {
    if (job_.unmasked(problem_).contains(keys)) return;
    for (int row = 0; row < rows_; ++row) {
      keep_only(row, keys, group_row(head, row).visible(problem_, job_, keys.begin), -kInfinity);
    }
  }

  void drop_weights(int head, Interval keys) {
    for (int row = 0; row < rows_; ++row) {
      const uint32_t kept =
          group_row(head, row).kept_by_dropout(problem_, job_, keys.begin, low_bits(keys.size()));
      keep_only(row, keys, kept, 0.0f);
    }
  }

  void keep_only(int row, Interval keys, uint32_t kept, float replacement) {
    for (uint32_t rest = ~kept & low_bits(keys.size()); rest != 0; rest &= rest - 1) {
      *scores_.at(__builtin_ctz(rest), row) = replacement;
    }
  }

  // A whole job's rows go to the results, and those of a part to the merge.
  void store_row(int head, int row) const {
    const float sum = row < rows_ ? *sum_.at(head, row) : 0.0f;
    LogSum log_sum{row < rows_ ? *maximum_.at(head, row) : kInitialMaximum, __builtin_logf(sum)};
    const int channels = problem_.value_head_size;
    const auto write = [&]<class T>(T* target, float factor) {
      for (int i = 0; i < channels; ++i) {
        narrow(sum == 0.0f ? 0.0f : *out_.at(head * rows_ + row, i) * (factor / sum), target[i]);
      }
    };
    if (part_.is_whole()) {
      const ResultRow result = group_row(head, row).result(job_);
      write(static_cast<Element*>(call_.buffers.out) + result.out_offset(problem_),
            result.complete(problem_, log_sum));
      result.store_log_sum(problem_, call_.buffers, log_sum);
    } else {
      const int64_t place = call_.split.first_partial_row(part_.workers, part_.worker) +
                            head * call_.split.jobs.rows + row;
      write(call_.partials.outs + place * channels, 1.0f);
      call_.partials.log_sums[place] = log_sum;
    }
  }

  const DecodingCall& call_;
  const Problem& problem_;
  const JobPart& part_;
  const Job& job_;
  const int rows_;  // that are live
  const bool fills_lanes_;
  const float scale_;

  Matrix query_;
  Matrix out_;
  Matrix maximum_;
  Matrix sum_;
  Matrix key_;
  Matrix value_;
  Matrix scores_;
};

template <class Element>
void merge_job(const DecodingCall& call, int job) {
  const Problem& problem = call.problem;
  const int channels = problem.value_head_size;
  Matrix total(1, channels);
  for (int index = 0; index < call.split.rows_of_job(); ++index) {
    const SplitJobs::Row row = call.split.row(problem, job * call.split.rows_of_job() + index);
    if (row.parts() < 2) continue;
    Merger merger;
    total.clear();
    for (int part = 0; part < row.parts(); ++part) {
      const int64_t place = row.partial_row(part);
      const LogSum log_sum = call.partials.log_sums[place];
      const float correction = merger.raise_to(log_sum.reference), weight = merger.absorb(log_sum);
      const float* const out = call.partials.outs + place * channels;
      for (int i = 0; i < channels; ++i) {
        total.data[i] = total.data[i] * correction + out[i] * weight;
      }
    }
    LogSum log_sum;
    float factor = merger.finish(log_sum);
    factor *= row.result.complete(problem, log_sum);
    Head<Element>(call.buffers.out, problem.out_layout(), row.result.batch, 0, row.result.head)
        .write(row.result.query, total, factor);
    row.result.store_log_sum(problem, call.buffers, log_sum);
  }
}

}  // namespace
}  // namespace jax_attn::cpu
