#include <math.h>

#include "check.h"
#include "core/portable_math.h"

int main(void) {
    for (double x = -700; x < 700; x += 0.0137) CHECK(fabs(bq_exp(x) / exp(x) - 1) < 1e-15);
    for (double x = 1e-300; x < 1e300; x *= 1.0137) CHECK(fabs(bq_log(x) - log(x)) <= 1e-15 * fabs(log(x)));
    for (double x = -10; x < 1e6; x += 7.77) {
        double sine, cosine;
        bq_sincos(x, &sine, &cosine);
        CHECK(fabs(sine - sin(x)) < 1e-15 && fabs(cosine - cos(x)) < 1e-15);
    }
    CHECK(bq_exp(0) == 1 && bq_exp(-INFINITY) == 0 && bq_exp(INFINITY) == INFINITY);
    CHECK(bq_log(1) == 0 && bq_log(0) == -INFINITY && isnan(bq_log(-1)));
    return 0;
}
