// The probes stay inside their memory and race with nothing, on every instruction set.
#include <math.h>
#include <string.h>

#include "check.h"

int main(void) {
    for (int i = 0; bq_instruction_set(i); i++) {
        bq_probe *probe = bq_probe_new(2, (3 << 20) + 5, bq_instruction_set(i));
        CHECK(probe);
        const double rates[] = {bq_probe_read_rate(probe, false), bq_probe_read_rate(probe, true),
                                bq_probe_product_rate(probe, false), bq_probe_product_rate(probe, true),
                                bq_probe_float_rate(probe)};
        for (size_t r = 0; r < sizeof rates / sizeof *rates; r++) CHECK(isfinite(rates[r]) && rates[r] > 0);
        bq_probe_free(probe);
    }
    CHECK(!bq_probe_new(0, 1 << 20, NULL) && strstr(bq_last_error(), "threads"));
    CHECK(!bq_probe_new(1, 100, NULL) && strstr(bq_last_error(), "100 bytes"));
    CHECK(!bq_probe_new(1, UINT64_MAX, NULL) && strstr(bq_last_error(), "bytes"));
    CHECK(!bq_probe_new(1, 1 << 20, "mmx") && strstr(bq_last_error(), "mmx"));
    CHECK(bq_live_handles() == 0);
    return 0;
}
