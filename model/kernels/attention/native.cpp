// Segment attention for small heads, which `native.py` has compiled into a CPU bundle.
//
// A vector's lanes are queries, so the softmax needs no sum across lanes, and keys and values are
// read where they lie. Keys come a chunk at a time, under a running maximum.

// AOTInductor builds this file's surroundings at -O1 and with no fused multiply-add.
#pragma GCC push_options
#pragma GCC optimize("O3", "fp-contract=fast")

namespace ctxunits {

// With four keys or columns at a time, a tile's sums fill half the registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, WIDEST = 4;
#elif defined(__AVX2__)
constexpr int LANES = 8, WIDEST = 2;
#else
constexpr int LANES = 4, WIDEST = 2;
#endif
constexpr int TILE = 4, CHUNK = 64, MAX_HEAD_SIZE = 32, BLOCK = LANES * WIDEST;
constexpr float LOG2_E = 1.44269504f;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

// Returns 2 to a power of at most 0. It stops at 2^-60, far from the slow subnormal numbers.
static inline Floats power_of_two(Floats x) {
  x = x < -60.f ? Floats{} - 60.f : x;
  const Floats shifted = x + 12582912.f;  // Its last bits are x, rounded to a whole number.
  const Floats f = x - (shifted - 12582912.f);
  Floats p = f * 1.5403530e-4f + 1.3333558e-3f;  // Taylor's series, within 2e-7 at |f| <= 1/2.
  p = (((p * f + 9.6181291e-3f) * f + 5.5504109e-2f) * f + 0.24022651f) * f + 0.69314718f;
  return (Floats)((Ints)(p * f + 1.f) + ((Ints)shifted << 23));
}

// One head of some queries of one segment. Rows of queries and outputs lie `width` floats apart.
struct Piece {
  const float *queries, *keys_values, *bias;
  float* outputs;
  int64_t query_count, key_count, width, size;
};

template <int VECTORS>
static void attend(const Piece piece) {
  const int64_t width = piece.width, size = piece.size;
  Floats queries[MAX_HEAD_SIZE][VECTORS], sums[MAX_HEAD_SIZE][VECTORS], weights[CHUNK][VECTORS];
  Floats highest[VECTORS], totals[VECTORS], fade[VECTORS];
  const float scale = LOG2_E / __builtin_sqrtf(size);
  for (int v = 0; v < VECTORS; v++) {
    highest[v] = Floats{} - 1e30f, totals[v] = Floats{};
    for (int d = 0; d < size; d++) queries[d][v] = sums[d][v] = Floats{};
  }
  for (int q = 0; q < piece.query_count; q++)
    for (int d = 0; d < size; d++)
      queries[d][q / LANES][q % LANES] = piece.queries[q * width + d] * scale;

  for (int64_t first = 0; first < piece.key_count; first += CHUNK) {
    const int count = piece.key_count - first < CHUNK ? piece.key_count - first : CHUNK;
    const float* chunk = piece.keys_values + first * 2 * width;
    Floats high[VECTORS];
    for (int v = 0; v < VECTORS; v++) high[v] = highest[v];
    for (int k = 0; k < count; k += TILE) {
      Floats logits[TILE][VECTORS];
      const float* keys[TILE];
      for (int t = 0; t < TILE; t++) {
        const int key = k + t < count ? k + t : count - 1;  // The last key fills the tile.
        keys[t] = chunk + key * 2 * width;
        const float bias = piece.bias[first + key] * LOG2_E;
        for (int v = 0; v < VECTORS; v++) logits[t][v] = bias - Floats{};
      }
      for (int d = 0; d < size; d++)
        for (int t = 0; t < TILE; t++)
          for (int v = 0; v < VECTORS; v++) logits[t][v] += queries[d][v] * keys[t][d];
      for (int t = 0; t < TILE; t++)
        for (int v = 0; v < VECTORS; v++) {
          weights[k + t][v] = logits[t][v];
          high[v] = logits[t][v] > high[v] ? logits[t][v] : high[v];
        }
    }
    for (int v = 0; v < VECTORS; v++) {
      fade[v] = power_of_two(highest[v] - high[v]);
      highest[v] = high[v], totals[v] *= fade[v];
    }
    for (int k = 0; k < count; k++)
      for (int v = 0; v < VECTORS; v++)
        totals[v] += weights[k][v] = power_of_two(weights[k][v] - high[v]);
    for (int d = 0; d < size; d += TILE) {
      Floats tile[TILE][VECTORS];
      for (int t = 0; t < TILE; t++)
        for (int v = 0; v < VECTORS; v++) tile[t][v] = sums[d + t][v] * fade[v];
      for (int k = 0; k < count; k++)
        for (int t = 0; t < TILE; t++)
          for (int v = 0; v < VECTORS; v++)
            tile[t][v] += weights[k][v] * chunk[(2 * k + 1) * width + d + t];
      for (int t = 0; t < TILE; t++)
        for (int v = 0; v < VECTORS; v++) sums[d + t][v] = tile[t][v];
    }
  }
  for (int v = 0; v < VECTORS && piece.key_count; v++)
    for (int d = 0; d < size; d++) sums[d][v] /= totals[v];
  for (int q = 0; q < piece.query_count; q++)
    for (int d = 0; d < size; d++) piece.outputs[q * width + d] = sums[d][q / LANES][q % LANES];
}

template <typename Element>
static Element* data_of(AtenTensorHandle tensor) {
  void* data;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, &data));
  return static_cast<Element*>(data);
}

// Threads take blocks of queries, each of which may hold parts of several segments.
extern "C" __attribute__((visibility("hidden"))) AOTITorchError aoti_torch_cpu_native_attention(
    AtenTensorHandle queries, AtenTensorHandle keys_values, AtenTensorHandle query_offsets,
    AtenTensorHandle key_offsets, AtenTensorHandle key_bias, AtenTensorHandle* outputs) {
  int64_t *shape, bounds;
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(queries, &shape));
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_numel(query_offsets, &bounds));
  const int64_t rows = shape[0], heads = shape[1], size = shape[2], width = heads * size;
  const int64_t strides[] = {width, size, 1};
  AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      3, shape, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, outputs));
  const float *q = data_of<float>(queries), *kv = data_of<float>(keys_values);
  const float* bias = data_of<float>(key_bias);
  const int32_t *starts = data_of<int32_t>(query_offsets), *keys = data_of<int32_t>(key_offsets);
  float* out = data_of<float>(*outputs);

#pragma omp parallel for collapse(2) schedule(dynamic)
  for (int64_t block = 0; block < rows; block += BLOCK)
    for (int64_t head = 0; head < heads; head++) {
      int64_t segment = 0;
      for (int64_t after = bounds - 1; after - segment > 1;)
        (starts[(segment + after) / 2] <= block ? segment : after) = (segment + after) / 2;
      for (; segment < bounds - 1 && starts[segment] < block + BLOCK; segment++) {
        const int64_t row = starts[segment] > block ? starts[segment] : block;
        const int64_t stop = starts[segment + 1], end = stop < block + BLOCK ? stop : block + BLOCK;
        const int64_t place = row * width + head * size, key = keys[segment];
        const Piece piece = {q + place, kv + 2 * key * width + head * size, bias + key, out + place,
                             end - row, keys[segment + 1] - key, width, size};
        if (end - row > 2 * LANES) attend<WIDEST>(piece);
        else if (end - row > LANES) attend<2>(piece);
        else if (end > row) attend<1>(piece);
      }
    }
  return AOTI_TORCH_SUCCESS;
}

}  // namespace ctxunits

#pragma GCC pop_options

using ctxunits::aoti_torch_cpu_native_attention;
