/* Runs a model from C: as an exported library, or with -DONNX_RUNTIME through that library's C interface.
 *
 * Arguments: the model's file, the threads, the calls to time, and the names of the inputs and
 * then of the outputs. The file "inputs" holds, for each input, a tw_tensor whose data is its size, and its bytes.
 * It prints a line at its first result, and then its peak memory in KiB and the seconds of one call.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "net.h"

static tw_tensor inputs[net_INPUT_COUNT];
static size_t input_bytes[net_INPUT_COUNT];

static void check(intptr_t failure) {
    if (failure) exit(1);
}

#ifdef ONNX_RUNTIME
/* The Python package has the library but not its header. These are places in OrtApi, which only grows at its end. */
enum { CREATE_ENV = 3, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10, SET_THREADS = 24 };
enum { CREATE_TENSOR = 49, CREATE_MEMORY_INFO = 69, RELEASE_VALUE = 96 };
typedef intptr_t (*function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);
const struct { const function *(*get_api)(uint32_t); } *OrtGetApiBase(void);
#define W(x) (intptr_t)(x)
#define CALL_8(place, a, b, c, d, e, f, g, h, ...) api[place](W(a), W(b), W(c), W(d), W(e), W(f), W(g), W(h))
#define CALL(...) CALL_8(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0)

static const function *api;
static void *session, *values[net_INPUT_COUNT];

static void load(const char *path, int threads) {
    void *environment, *options, *memory;
    api = OrtGetApiBase()->get_api(16);
    check(CALL(CREATE_ENV, 3, "benchmark", &environment) || CALL(CREATE_OPTIONS, &options));
    check(CALL(SET_THREADS, options, threads) || CALL(CREATE_SESSION, environment, path, options, &session));
    check(CALL(CREATE_MEMORY_INFO, 0, 0, &memory));
    for (int i = 0; i < net_INPUT_COUNT; i++) {
        tw_tensor *x = inputs + i;
        check(CALL(CREATE_TENSOR, memory, x->data, input_bytes[i], x->shape, x->rank, x->type, values + i));
    }
}

static void run(char **names) {
    void *outputs[net_OUTPUT_COUNT] = {0};
    check(CALL(RUN, session, 0, names, values, net_INPUT_COUNT, names + net_INPUT_COUNT, net_OUTPUT_COUNT, outputs));
    for (int i = 0; i < net_OUTPUT_COUNT; i++) CALL(RELEASE_VALUE, outputs[i]);
}
#else
static net_model *model;

static void load(const char *path, int threads) { check(net_open(path, threads, &model)); }

static void run(char **names) {
    tw_tensor outputs[net_OUTPUT_COUNT];
    check(net_run(model, inputs, outputs));
    net_free(outputs);
}
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

/* getrusage would count the memory of the process that started this one. */
static long peak_memory(void) {
    FILE *file = fopen("/proc/self/status", "r");
    char line[256];
    long size = 0;
    while (fgets(line, sizeof line, file)) sscanf(line, "VmHWM: %ld", &size);
    return size;
}

int main(int count, char **arguments) {
    FILE *file = fopen("inputs", "rb");
    for (int i = 0; i < net_INPUT_COUNT; i++) {
        check(!fread(inputs + i, sizeof *inputs, 1, file));
        input_bytes[i] = (size_t)inputs[i].data;
        inputs[i].data = malloc(input_bytes[i]);
        check(!fread(inputs[i].data, input_bytes[i], 1, file));
    }
    load(arguments[1], atoi(arguments[2]));
    run(arguments + 4);
    puts("ready");
    fflush(stdout);
    int calls = atoi(arguments[3]);
    double start = now();
    for (int i = 0; i < calls; i++) run(arguments + 4);
    double seconds = (now() - start) / calls;
    printf("%ld %g\n", peak_memory(), seconds);
    return 0;
}
