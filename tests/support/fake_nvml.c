/* A stand-in for libnvidia-ml.so.1, for the real pynvml to load.
 *
 * Board N of four has (N + 1) * 20 GB, of which 3 GB are used and 1 GB is the driver's reserve.
 * FAKE_NVML_MIG=K splits board 3 into K slices of 10 GB.
 * FAKE_NVML_FAULTS is read at each call, and lists faults such as "memory_v2=3 power@1=15 utilization=hang":
 * a call, optionally one board, and an NVML error code.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define GB 1000000000ULL
enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
enum { BOARDS = 4, MIG_BOARD = 3 };

typedef struct { int board, slice; } Device; /* slice is 0 for a whole board */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } MemoryV2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned version, sensor; int celsius; } Temperature;

static Device devices[] = {{0, 0}, {1, 0}, {2, 0}, {3, 0}, {MIG_BOARD, 1}, {MIG_BOARD, 2}};

static int slices(void) {
    const char *count = getenv("FAKE_NVML_MIG");
    return count ? atoi(count) : 0;
}

static int is_split(const Device *d) { return d->board == MIG_BOARD && !d->slice && slices(); }

static int fault(const char *call, const Device *d) {
    const char *faults = getenv("FAKE_NVML_FAULTS");
    char everywhere[64], here[64];
    snprintf(everywhere, sizeof everywhere, "%s=", call);
    snprintf(here, sizeof here, "%s@%d=", call, d ? d->board : -1);
    const char *found = !faults ? NULL : strstr(faults, here) ? strstr(faults, here) : strstr(faults, everywhere);
    if (!found) return SUCCESS;
    const char *code = strchr(found, '=') + 1;
    while (*code == 'h') pause();
    return atoi(code);
}

#define OR_FAIL(call, d) do { int code = fault(call, d); if (code) return code; } while (0)

int nvmlInitWithFlags(unsigned flags) { return fault("init", NULL); }
const char *nvmlErrorString(int code) { return "Fake error"; }

int nvmlDeviceGetUUID(const Device *d, char *uuid, unsigned size) {
    snprintf(uuid, size, "%s-000000%d%d-aaaa-bbbb-cccc-dddddddddddd", d->slice ? "MIG" : "GPU", d->slice, d->board);
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *wanted, Device **found) {
    for (int i = 0; i < BOARDS + slices(); i++) {
        char uuid[96];
        nvmlDeviceGetUUID(&devices[i], uuid, sizeof uuid);
        if (!strcmp(uuid, wanted)) {
            *found = &devices[i];
            return fault("handle", *found);
        }
    }
    return NOT_FOUND;
}

int nvmlDeviceGetMigMode(const Device *d, unsigned *current, unsigned *pending) {
    *current = *pending = is_split(d);
    return d->board == MIG_BOARD ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(const Device *d, unsigned *count) {
    *count = 7;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(const Device *d, unsigned index, Device **found) {
    if (!is_split(d) || (int)index >= slices()) return NOT_FOUND;
    *found = &devices[BOARDS + index];
    return SUCCESS;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(const Device *d, Device **found) {
    *found = &devices[d->board];
    return SUCCESS;
}

static int read_memory(const Device *d, MemoryV2 *m) {
    if (is_split(d)) return NO_PERMISSION;
    m->total = d->slice ? 10 * GB : (d->board + 1) * 20 * GB;
    m->reserved = 1 * GB;
    m->used = 3 * GB;
    m->free = m->total - m->reserved - m->used;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(const Device *d, MemoryV2 *m) {
    OR_FAIL("memory_v2", d);
    return read_memory(d, m);
}

int nvmlDeviceGetMemoryInfo(const Device *d, Memory *m) {
    OR_FAIL("memory_v1", d);
    MemoryV2 v2 = {0};
    int code = read_memory(d, &v2);
    *m = (Memory){v2.total, v2.free, v2.used + v2.reserved};
    return code;
}

int nvmlDeviceGetUtilizationRates(const Device *d, Utilization *u) {
    OR_FAIL("utilization", d);
    *u = (Utilization){90 + d->board, 5};
    return d->slice || is_split(d) ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetTemperature(const Device *d, unsigned sensor, unsigned *celsius) {
    OR_FAIL("temperature_old", d);
    *celsius = 60 + d->board;
    return d->slice ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetTemperatureV(const Device *d, Temperature *t) {
    OR_FAIL("temperature_v", d);
    t->celsius = 60 + d->board;
    return d->slice ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetPowerUsage(const Device *d, unsigned *milliwatts) {
    OR_FAIL("power", d);
    *milliwatts = 300500 + 1000 * d->board;
    return d->slice ? NOT_SUPPORTED : SUCCESS;
}

/* In a container these lists hold the host's PIDs, so nothing may rest on them. */
int nvmlDeviceGetComputeRunningProcesses_v3(const Device *d, unsigned *count, void *processes) { abort(); }
