/* Refuses the library its first allocation or thread, then its second, and so on. It prints each round's status. */
#include <assert.h>
#include <pthread.h>
#include <stdio.h>

#include "net.h"

static int until_refusal, held;

void *__real_malloc(size_t);
void __real_free(void *);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __real_pthread_join(pthread_t, void **);

static int is_granted(void) {
    if (until_refusal-- == 0) return 0;
    held++;
    return 1;
}

void *__wrap_malloc(size_t size) { return is_granted() ? __real_malloc(size) : NULL; }

void __wrap_free(void *memory) {
    held--;
    __real_free(memory);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *options, void *(*start)(void *), void *argument) {
    return is_granted() ? __real_pthread_create(thread, options, start, argument) : 1;
}

int __wrap_pthread_join(pthread_t thread, void **result) {
    held--;
    return __real_pthread_join(thread, result);
}

int main(void) {
    float x[3 * 16] = {1};
    int64_t rows[2] = {0, 2};
    tw_tensor inputs[2] = {{x, TW_TYPE_FLOAT32, 2, {3, 16}}, {rows, TW_TYPE_INT64, 1, {2}}};
    int status;
    int round = 0;
    do {
        net_model *model;
        tw_tensor output;
        until_refusal = round++;
        status = net_open("net.weights", 3, &model);
        assert((status == TW_OK) == (model != NULL));
        if (status == TW_OK) {
            status = net_run(model, inputs, &output);
            if (status != TW_OK) assert(output.data == NULL && net_run(model, inputs, &output) == TW_OK);
            assert(((float *)output.data)[15] == 1 && ((float *)output.data)[16] == 0);
            net_free(&output);
        }
        net_close(model);
        assert(held == 0);
        printf("%d\n", status);
    } while (status != TW_OK);
    return 0;
}
