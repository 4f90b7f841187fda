// Transcendental functions built from +, -, * and / alone, so that every machine gives the same bits. libm's do not.
// Each is within a few units in the last place of a double.
#pragma once

// The CUDA library compiles these two for the device.
#ifdef __CUDACC__
#define BQ_ANYWHERE __host__ __device__
#else
#define BQ_ANYWHERE
#endif

BQ_ANYWHERE double bq_exp(double x);

// -infinity at 0, NaN below it.
BQ_ANYWHERE double bq_log(double x);

// For a positive base.
static inline double bq_pow(double base, double exponent) { return bq_exp(exponent * bq_log(base)); }

// For |x| < 1e6 * pi; beyond that the error grows with x.
void bq_sincos(double x, double *sine, double *cosine);
