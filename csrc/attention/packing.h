// Copies a sequence's tokens between the strided tensors and the matrices that the products use.
//
// This header is compiled once for each instruction set: see simd/for_each_isa.h.

namespace dp::attention::DP_ISA_NAME {

constexpr CopyAxis kNoAxis = {1, 0, 0};

// Calls `body` with a value of this dtype, which must be one that is computed in T.
template <typename T, typename Body>
void dispatch_stored(ScalarType dtype, const Body& body) {
  dispatch_floating(dtype, [&](auto stored) {
    if constexpr (std::is_same_v<Widened<decltype(stored)>, T>) body(stored);
  });
}

// Reads and writes the tokens of one sequence, for a kernel that computes in T.
template <typename T>
struct TokenIo {
  static constexpr int64_t L = kLanes<T>;

  const Problem& problem;
  Sequence sequence;

  // Reads `count` tokens from `first` on into `to` from row `slot` on, padded with zeros.
  void read(const Operand& from, int64_t first, int64_t count, const Matrix<T>& to,
            int64_t slot) const {
    with_data(from, [&](const auto* data) {
      const int64_t dim = problem.head_dim, per_channel = from.per_channel;
      TokenCursor cursor(from, sequence, first);
      if (per_channel != 1) return read_strided(data, cursor, count, per_channel, to, slot);
      for (int64_t i = 0; i < count; ++i) {
        const auto* token = data + cursor.next();
        Element<T>* row = to.elements(slot + i);
        int64_t c = 0;
        for (; c + L <= dim; c += L) store(row + c, load(token + c));
        if (c < dim) store(row + c, load(token + c, dim - c));
      }
    });
  }

  // Writes `factor` times the rows of `from`, from `slot` on, to tokens with adjacent channels.
  void write(const Operand& to, int64_t first, int64_t count, const Matrix<T>& from, int64_t slot,
             T factor) const {
    with_data(to, [&](auto* data) {
      const int64_t dim = problem.head_dim;
      TokenCursor cursor(to, sequence, first);
      for (int64_t i = 0; i < count; ++i) {
        auto* token = data + cursor.next();
        const T* row = from.row(slot + i);
        int64_t c = 0;
        for (; c + L <= dim; c += L) store(token + c, load(row + c) * factor);
        if (c < dim) store(token + c, load(row + c) * factor, dim - c);
      }
    });
  }

  // Writes zeros to the tokens from `first` up to `end`.
  void write_zeros(const Operand& to, int64_t first, int64_t end) const {
    with_data(to, [&](auto* data) {
      TokenCursor cursor(to, sequence, first);
      for (int64_t i = first; i < end; ++i) std::fill_n(data + cursor.next(), problem.head_dim, 0);
    });
  }

 private:
  template <typename Body>
  void with_data(const Operand& operand, const Body& body) const {
    dispatch_dtype(problem.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      if constexpr (std::is_same_v<Widened<Stored>, T>) {
        body(static_cast<Stored*>(operand.data));
      }
    });
  }

  // Reads squares of L channels by L tokens, and transposes them. In a channels-first image the
  // tokens are adjacent, so that one load reads a channel of all of them.
  template <typename Stored>
  void read_strided(const Stored* data, TokenCursor cursor, int64_t count, int64_t per_channel,
                    const Matrix<T>& to, int64_t slot) const {
    const int64_t dim = problem.head_dim;
    for (int64_t top = 0; top < count; top += L) {
      const int64_t tokens = lesser(L, count - top);
      int64_t offsets[L];
      bool adjacent = true;
      for (int64_t i = 0; i < tokens; ++i) {
        offsets[i] = cursor.next();
        adjacent &= offsets[i] == offsets[0] + i;
      }
      for (int64_t left = 0; left < dim; left += L) {
        Vec<T> square[L] = {};
        for (int64_t c = 0; c < lesser(L, dim - left); ++c) {
          const Stored* channel = data + (left + c) * per_channel;
          if (adjacent) square[c] = load(channel + offsets[0], tokens);
          for (int64_t i = 0; !adjacent && i < tokens; ++i) square[c][i] = T(channel[offsets[i]]);
        }
        transpose(square);
        for (int64_t i = 0; i < L; ++i) store(to.elements(slot + top + i) + left, square[i]);
      }
    }
  }
};

// Transposes `rows` x `columns` words. The last vector of each new row is padded with zeros.
template <typename T>
void transpose_words(const Matrix<T>& from, int64_t rows, int64_t columns, const Matrix<T>& to) {
  constexpr int64_t L = kLanes<T>;
  for (int64_t top = 0; top < rows; top += L) {
    for (int64_t left = 0; left < columns; left += L) {
      Vec<T> square[L];
      DP_UNROLL
      for (int64_t i = 0; i < L; ++i) {
        square[i] = top + i < rows ? load(from.row(top + i) + left) : Vec<T>{};
      }
      transpose(square);
      DP_UNROLL
      for (int64_t i = 0; i < L; ++i) store(to.row(left + i) + top, square[i]);
    }
  }
}

// Holds tokens as rows, in the two forms that products need. The forms differ only where a word
// holds two values.
template <typename T>
class TokenMatrix {
 public:
  TokenMatrix(int64_t capacity, int64_t dim)
      : dim_(dim),
        rows_(capacity, ceil_div(dim, kPerWord)),
        pairs_(kPerWord == 2 ? ceil_div(capacity, 2) : 0, dim) {}

  // The form for a product that sums over the channels.
  const Matrix<T>& by_channel() const { return rows_; }

  // The form for a product that sums over the tokens. It is valid after `pair_tokens`.
  const Matrix<T>& by_token() const { return kPerWord == 2 ? pairs_ : rows_; }

  void pair_tokens(int64_t first, int64_t count) const {
    for (int64_t i = first; kPerWord == 2 && i < first + count; i += 2) {
      for (int64_t c = 0; c < dim_; c += kLanes<T>) {
        const Vec<T> lower = i + 1 < first + count ? load(rows_.elements(i + 1) + c) : Vec<T>{};
        store_row_pair(pairs_, i, c / kLanes<T>, load(rows_.elements(i) + c), lower);
      }
    }
  }

  // Repeats the last of `count` tokens up to a multiple of kRowUnit. Unlike a row of zeros, a
  // repeated key cannot raise the largest score.
  void repeat_last(int64_t count) const {
    for (int64_t i = count; i % kRowUnit; ++i) {
      memcpy(rows_.row(i), rows_.row(count - 1), rows_.stride() * sizeof(T));
    }
  }

 private:
  const int64_t dim_;
  const Matrix<T> rows_, pairs_;
};

}  // namespace dp::attention::DP_ISA_NAME
