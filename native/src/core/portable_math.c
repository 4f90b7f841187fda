#include "core/portable_math.h"

#include <math.h> // only for functions whose results are exact: floor, frexp, ldexp

// Constants in two parts. The first has trailing zero bits, so its product with a small integer is exact.
static const double LN2_HIGH = 0x1.62e42feep-1, LN2_LOW = 0x1.a39ef35793c76p-33;
static const double HALF_PI_HIGH = 0x1.921fb544p+0, HALF_PI_LOW = 0x1.0b4611a626331p-34;

BQ_ANYWHERE double bq_exp(double x) {
    if (isnan(x)) return x;
    if (x > 710) return INFINITY;
    if (x < -746) return 0;
    double twos = floor(x / (LN2_HIGH + LN2_LOW) + 0.5);
    double rest = x - twos * LN2_HIGH - twos * LN2_LOW;
    double series = 1;
#pragma GCC unroll 14
    for (int term = 14; term > 0; term--) series = 1 + series * (rest * (1.0 / term));
    return ldexp(series, (int)twos);
}

BQ_ANYWHERE double bq_log(double x) {
    if (!(x > 0)) return x == 0 ? -INFINITY : NAN;
    if (isinf(x)) return x;
    int twos;
    double mantissa = frexp(x, &twos);
    if (mantissa < 0.7071067811865476) mantissa *= 2, twos--;
    // log m = 2 atanh(s), with |s| < 0.172.
    double s = (mantissa - 1) / (mantissa + 1), series = 0;
#pragma GCC unroll 12
    for (int odd = 23; odd > 0; odd -= 2) series = series * (s * s) + 1.0 / odd;
    return twos * LN2_HIGH + (2 * s * series + twos * LN2_LOW);
}

void bq_sincos(double x, double *sine, double *cosine) {
    double quarters = floor(x / (HALF_PI_HIGH + HALF_PI_LOW) + 0.5);
    double rest = x - quarters * HALF_PI_HIGH - quarters * HALF_PI_LOW;
    double s = 1, c = 1;
#pragma GCC unroll 9
    for (int even = 18; even > 0; even -= 2) {
        s = 1 - s * (rest * rest * (1.0 / (even * (even + 1))));
        c = 1 - c * (rest * rest * (1.0 / (even * (even - 1))));
    }
    s *= rest;
    const double turned[] = {s, c, -s, -c};
    *sine = turned[(long long)quarters & 3];
    *cosine = turned[((long long)quarters + 1) & 3];
}
