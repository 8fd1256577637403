#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint16_t bf16;
typedef uint32_t words __attribute__((vector_size(32), aligned(2), may_alias));
typedef float floats __attribute__((vector_size(32), aligned(4), may_alias));

static inline float wide(bf16 x) {
    union { uint32_t bits; float value; } both = {(uint32_t)x << 16};
    return both.value;
}

static inline bf16 narrow(float x) {
    union { float value; uint32_t bits; } both = {x};
    return x != x ? 0x7FC0 : (both.bits + 0x7FFF + (both.bits >> 16 & 1)) >> 16;
}

/* A norm's weights are bfloat16 or float32. */
static inline float norm_at(const void *weight, int64_t itemsize, int64_t k) {
    return itemsize == 4 ? ((const float *)weight)[k] : wide(((const bf16 *)weight)[k]);
}

/* A core reads several streams that lie far apart in two thirds of the time that it needs for one. */
enum { STREAMS = 4 };

/* A word holds two weights, so each 16 inputs lie as their 8 even ones and then their 8 odd ones. */
static inline void dots(const bf16 *weight, const int64_t rows[STREAMS], const float *x, float *out, int64_t depth) {
    floats sums[STREAMS][2] = {0};
    for (int64_t k = 0; k < depth; k += 32)
        for (int stream = 0; stream < STREAMS; stream++) {
            const bf16 *line = weight + rows[stream] * depth + k;
            __builtin_prefetch(line + 256);
            for (int half = 0; half < 32; half += 16) {
                words pairs = *(const words *)(line + half);
                sums[stream][0] += (floats)(pairs << 16) * *(const floats *)(x + k + half);
                sums[stream][1] += (floats)(pairs & 0xFFFF0000u) * *(const floats *)(x + k + half + 8);
            }
        }
    for (int stream = 0; stream < STREAMS; stream++) {
        floats sum = sums[stream][0] + sums[stream][1];
        out[stream] = ((sum[0] + sum[4]) + (sum[2] + sum[6])) + ((sum[1] + sum[5]) + (sum[3] + sum[7]));
    }
}

/* With `norm_weight`, `update` is added to `x` in place and the sum is normalised. `gated` applies SiLU. */
void gemv(const bf16 *weight, const bf16 *bias, bf16 *x, const bf16 *update, const void *norm_weight, bf16 *out,
          int64_t tokens, int64_t width, int64_t depth, int64_t gated, int64_t threads, int64_t norm_itemsize,
          double eps, double scale) {
    float *inputs = malloc(tokens * depth * sizeof(float));
    for (int64_t t = 0; t < tokens; t++) {
        bf16 *own = x + t * depth;
        float squares = 0;
        for (int64_t k = 0; k < depth; k++) {
            if (update) own[k] = narrow(wide(own[k]) + (float)scale * wide(update[t * depth + k]));
            squares += wide(own[k]) * wide(own[k]);
        }
        float factor = 1 / sqrtf(squares / depth + eps);
        for (int64_t k = 0; k < depth; k++)
            inputs[t * depth + (k & ~15) + k % 2 * 8 + k % 16 / 2] =
                wide(own[k]) * (norm_weight ? factor * norm_at(norm_weight, norm_itemsize, k) : 1);
    }
    /* If `gated`, the first half of the streams are gate rows, and the second half their up rows. */
    int64_t outputs = gated ? STREAMS / 2 : STREAMS, share = (width + outputs - 1) / outputs;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t n = 0; n < share; n++) {
        int64_t rows[STREAMS];
        for (int i = 0; i < outputs; i++) {
            rows[i] = n + i * share < width ? n + i * share : n;
            if (gated) rows[outputs + i] = width + rows[i];
        }
        for (int64_t t = 0; t < tokens; t++) {
            float y[STREAMS];
            dots(weight, rows, inputs + t * depth, y, depth);
            for (int i = 0; bias && i < STREAMS; i++) y[i] += wide(bias[rows[i]]);
            for (int i = 0; i < outputs; i++)
                out[t * width + rows[i]] = narrow(gated ? y[i] / (1 + expf(-y[i])) * y[outputs + i] : y[i]);
        }
    }
    free(inputs);
}

static void rotate(const bf16 *x, const void *norm_weight, const float *angles, bf16 *out, int64_t heads, int64_t dim,
                   int64_t norm_itemsize, double eps) {
    for (int64_t half = dim / 2; heads--; x += dim, out += dim) {
        float squares = 0;
        for (int64_t k = 0; norm_weight && k < dim; k++) squares += wide(x[k]) * wide(x[k]);
        float factor = 1 / sqrtf(squares / dim + eps);
        for (int64_t k = 0; k < half; k++) {
            float a = wide(x[k]) * (norm_weight ? factor * norm_at(norm_weight, norm_itemsize, k) : 1);
            float b = wide(x[half + k]) * (norm_weight ? factor * norm_at(norm_weight, norm_itemsize, half + k) : 1);
            out[k] = narrow(a * angles[k] - b * angles[half + k]);
            out[half + k] = narrow(b * angles[k] + a * angles[half + k]);
        }
    }
}

/* For whole heads that rotate by halves. The rows of `q`, `k` and `v` are `stride` apart. */
void rotate_and_cache(const bf16 *q, const bf16 *k, const bf16 *v, bf16 *out, bf16 *keys, bf16 *values,
                      const int32_t *positions, const int32_t *slots, const float *table, const void *q_norm,
                      const void *k_norm, int64_t tokens, int64_t stride, int64_t heads, int64_t kv_heads, int64_t dim,
                      int64_t norm_itemsize, double eps) {
    for (int64_t t = 0; t < tokens; t++) {
        const float *angles = table + positions[t] * dim;
        rotate(q + t * stride, q_norm, angles, out + t * heads * dim, heads, dim, norm_itemsize, eps);
        if (slots[t] < 0) continue;
        rotate(k + t * stride, k_norm, angles, keys + slots[t] * kv_heads * dim, kv_heads, dim, norm_itemsize, eps);
        memcpy(values + slots[t] * kv_heads * dim, v + t * stride, kv_heads * dim * sizeof(bf16));
    }
}
