/* Prints the threads that the library takes on each of four made-up machines, and checks their signal masks. */
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "net.h"

static enum { NO_SYS, SIBLINGS, QUOTA_VERSION_2, QUOTA_VERSION_1, MACHINES } machine;
static int threads;

FILE *__real_fopen(const char *, const char *);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

static FILE *holding(char *text) { return fmemopen(text, strlen(text), "r"); }

static int blocks_signals(void) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    return sigismember(&blocked, SIGTERM);
}

/* The process may use the CPUs 1, 2, 63 and 65. */
int __wrap_sched_getaffinity(int process, size_t size, uint64_t *mask) {
    memset(mask, 0, size);
    mask[0] = 6 | (uint64_t)1 << 63;
    mask[1] = 2;
    return 0;
}

FILE *__wrap_fopen(const char *path, const char *mode) {
    if (strncmp(path, "/sys/", 5) != 0) return __real_fopen(path, mode);
    if (machine == SIBLINGS && (strstr(path, "/cpu1/") || strstr(path, "/cpu65/"))) return holding("1,65\n");
    if (machine == QUOTA_VERSION_2 && strstr(path, "cpu.max")) return holding("100000 100000\n");
    if (machine == QUOTA_VERSION_1 && strstr(path, "cfs_quota")) return holding("150000\n");
    if (machine == QUOTA_VERSION_1 && strstr(path, "cfs_period")) return holding("100000\n");
    return NULL;
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *options, void *(*start)(void *), void *argument) {
    assert(blocks_signals());
    threads++;
    return __real_pthread_create(thread, options, start, argument);
}

int main(void) {
    for (machine = NO_SYS; machine < MACHINES; machine++) {
        net_model *model;
        threads = 1;
        assert(net_open("net.weights", 0, &model) == TW_OK && !blocks_signals());
        printf("%d\n", threads);
        net_close(model);
    }
    return 0;
}
