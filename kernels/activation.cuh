// The functions of one value, numbered as `Activation` in src/program/op.rs.
#pragma once
#include "common.cuh"

// With Abramowitz and Stegun's formula 7.1.26 for the error function.
INLINE float gelu_erf(float x) {
    float z = fabsf(x) * 0.70710678f, t = fast_reciprocal(1.0f + 0.3275911f * z);
    float series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return fmaxf(x, 0.0f) - 0.5f * fabsf(x) * series * fast_exp(-z * z);
}

// The logarithm loses small values, so they take a series.
INLINE float softplus(float x) {
    float e = fast_exp(-fabsf(x)), series = e * (1.0f - e * (0.5f - e * (1.0f / 3 - e * 0.25f)));
    return fmaxf(x, 0.0f) + (e < 0.05f ? series : fast_log2(1.0f + e) * (1.0f / LOG2_E));
}

INLINE float activated(u32 activation, float x) {
    if (activation == 1) return silu(x);
    if (activation == 2) return x * sigmoid(1.5957691f * (x + 0.044715f * x * x * x));
    if (activation == 3) return gelu_erf(x);
    if (activation == 4) return fmaxf(x, 0.0f) * x;
    if (activation == 5) return soft_cap(x, 1.0f);
    if (activation == 6) return sigmoid(x);
    if (activation == 7) return fmaxf(x, 0.0f) + fast_log2(1.0f + fast_exp(-fabsf(x))) / LOG2_E;
    return x;
}
