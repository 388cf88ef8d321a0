// The loop over blocks of queries and keys that attention's forward and backward share.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

// One thread's buffers and loops. `Pass` derives from this, and provides:
//
//   pair_keys(step)                 finishes the packing of a block of keys and values
//   begin_queries(block)            reads a block of queries
//   add_keys(step)                  does the work of one step
//   skip_keys(step)                 takes the place of add_keys where the mask hides every score
//   end_queries(block, number)      writes the results for a block of queries
//   prefetch_queries(s, block)      queues what begin_queries will read from sequence s
//   prefetch_results(step)          queues the memory that will soon be written
template <typename T, typename Pass>
class BlockLoop {
 public:
  explicit BlockLoop(const Problem& problem) : p(problem), io{problem, {}}, prefetcher(problem) {}

  // Runs one split of one sequence.
  void run(int64_t task) {
    Pass& pass = static_cast<Pass&>(*this);
    if (task / p.splits != selected) {
      selected = task / p.splits, packed = 0, io.sequence = p.sequence(selected);
    }
    const auto [begin, end] = blocks_of(task % p.splits);
    for (int64_t b = begin; b < end; ++b) {
      const Block block = query_block(io.sequence, b);
      pass.begin_queries(block);
      if (p.dropout.exists) dropout.draw_queries(io.sequence, block);
      sums.clear(round_up(dim, kRowUnit));
      for (int64_t key = 0; key < io.sequence.valid_keys; key += kKeyBlock) {
        const Step step{block, key_block(io.sequence, key), keeps_keys ? key : 0, b == begin,
                        b + 1 == end};
        if (key == packed) pack_keys(step), pass.pair_keys(step);
        if (prefetches) queue_prefetches(step, b);
        if (p.mask.exists && !mask.read(io.sequence, block, step.keys)) {
          pass.skip_keys(step);
          continue;
        }
        if (p.dropout.exists) dropout.draw_keys(io.sequence, step.keys);
        pass.add_keys(step);
      }
      pass.end_queries(block, b);
    }
  }

 protected:
  using V = Vec<T>;
  static constexpr int64_t L = kLanes<T>;

  // Returns the range of the current sequence's query blocks that belong to a split.
  std::pair<int64_t, int64_t> blocks_of(int64_t split) const {
    const int64_t blocks = ceil_div(io.sequence.queries, kQueryBlock);
    return {blocks * split / p.splits, blocks * (split + 1) / p.splits};
  }

  // Reads a block of tokens into `rows`, and its transpose into `columns`.
  void read_block(const Operand& from, Block block, const TokenMatrix<T>& rows,
                  const Matrix<T>& columns) const {
    io.read(from, block.first, block.count, rows.by_channel(), 0);
    transpose_words(rows.by_channel(), block.count, words, columns);
  }

  // Returns a step's keys or values as a left operand with one row for each token.
  Left<T> token_rows(const Operand& from, const TokenMatrix<T>& packed, const Step& step) const {
    if (!reads_in_place(from, step)) return rows_of(packed.by_channel(), step.slot);
    const int64_t offset = TokenCursor(from, io.sequence, step.keys.first).next();
    return {static_cast<const T*>(from.data) + offset, from.per_column, 1};
  }

  // Returns them as a left operand with one row for each channel.
  Left<T> channel_rows(const Operand& from, const TokenMatrix<T>& packed, const Step& step) const {
    const Left<T> rows =
        kPerWord == 2 ? rows_of(packed.by_token(), step.slot / 2) : token_rows(from, packed, step);
    return {rows.data, rows.per_step, rows.per_row};
  }

  // Writes `factor` times the columns of `sums` to a block of tokens.
  void write_sums(const Operand& to, Block block, T factor) const {
    transpose_words(sums, dim, block.count, staging);
    io.write(to, block.first, block.count, staging, 0, factor);
  }

  // Returns exp(scale * (score - reference)). Subtracting first keeps large scores exact. A weight
  // that is about to be rounded to bfloat16 needs only the coarse polynomial.
  DP_INLINE static V weight(V score, V reference, T log2_scale) {
    return exp2<kPerWord == 2>((score - reference) * log2_scale);
  }

  // Whether the mask changes the scores of the current step.
  bool is_masked() const { return p.mask.exists && !mask.is_neutral(); }

  const Problem& p;
  TokenIo<T> io;
  Prefetcher prefetcher;
  MaskBlock<T> mask{p};
  DropoutBlock<T> dropout{p};
  const int64_t dim = p.head_dim, words = ceil_div(dim, kPerWord);
  const T log2_scale = p.log2_scale<T>();
  // With a single block of queries no key is needed twice, so all key blocks share one slot.
  const bool keeps_keys = p.queries > kQueryBlock;
  const int64_t key_capacity = keeps_keys ? p.keys : kKeyBlock;

  const TokenMatrix<T> keys{key_capacity, dim}, values{key_capacity, dim};
  const TokenMatrix<T> queries{kQueryBlock, dim};
  const Matrix<T> queries_t{words, kQueryBlock}, scores{kKeyBlock, kQueryBlock};
  const Matrix<T> sums{dim, kQueryBlock};  // The transposed output, or gradient of the queries.
  const Matrix<T> staging{kQueryBlock, dim};

 private:
  // Query blocks are whole vectors, and are as equal in size as that allows.
  static Block query_block(const Sequence& s, int64_t b) {
    const int64_t vectors = ceil_div(s.queries, L), blocks = ceil_div(s.queries, kQueryBlock);
    const int64_t first = vectors * b / blocks * L;
    return {first, lesser(vectors * (b + 1) / blocks * L, s.queries) - first};
  }

  static Block key_block(const Sequence& s, int64_t first) {
    return {first, lesser(kKeyBlock, s.valid_keys - first)};
  }

  void pack_keys(const Step& step) {
    const auto [first, count] = step.keys;
    for (const auto& [from, to] : {std::pair(&p.k, &keys), std::pair(&p.v, &values)}) {
      if (reads_in_place(*from, step)) continue;
      io.read(*from, first, count, to->by_channel(), step.slot);
      to->repeat_last(step.slot + count);
    }
    packed += count;
  }

  // Packing is skipped if it would convert and pad nothing, and the block is either used only once
  // or already as compact in memory as its copy would be.
  bool reads_in_place(const Operand& from, const Step& step) const {
    return p.value_bytes == sizeof(T) && !p.window && from.per_channel == 1 &&
           dim % kRowUnit == 0 && step.keys.count % kRowUnit == 0 &&
           (!keeps_keys || from.per_column <= keys.by_channel().stride());
  }

  void prefetch_keys(const Sequence& s, int64_t first) {
    const int64_t count = key_block(s, first).count;
    prefetcher.add(p.k, s, first, count), prefetcher.add(p.v, s, first, count);
  }

  void prefetch_mask(const Step& step, int64_t b) {
    const Sequence& s = io.sequence;
    const int64_t next_key = step.keys.first + step.keys.count;
    if (next_key < s.valid_keys) {
      mask.prefetch(s, step.queries, key_block(s, next_key), prefetcher);
    } else if (step.queries.first + step.queries.count < s.queries) {
      mask.prefetch(s, query_block(s, b + 1), key_block(s, 0), prefetcher);
    }
  }

  // Queues what the next step will read. A thread's next task is usually the next in order.
  void queue_prefetches(const Step& step, int64_t b) {
    Pass& pass = static_cast<Pass&>(*this);
    const Sequence& s = io.sequence;
    prefetcher.clear();
    if (packed < s.valid_keys) {
      prefetch_keys(s, packed);
    } else if (step.keys.first + step.keys.count == s.valid_keys) {
      if (step.queries.first + step.queries.count < s.queries) {
        pass.prefetch_queries(s, query_block(s, b + 1));
      } else if (selected + 1 < sequences) {
        const Sequence next = p.sequence(selected + 1);
        pass.prefetch_queries(next, query_block(next, 0));
        prefetch_keys(next, 0);
      }
    }
    pass.prefetch_results(step);
    if (p.mask.exists) prefetch_mask(step, b);
  }

  const int64_t sequences = p.sequences();
  // Short plain sequences follow each other closely in memory. On AMD Zen 5, prefetching them cost
  // 4 to 12%.
  const bool prefetches = p.window || p.queries + p.keys > 256;
  int64_t selected = -1;  // The number of the current sequence.
  int64_t packed = 0;     // The number of its keys that have been packed.
};

}  // namespace dp::attention::DP_ISA_NAME
