/* One model takes the other's result. This is both C99 and C++. */
#include <stdio.h>

#include "net.h"
#include "other.h"

int main(int count, char **paths) {
    float x[3 * 16];
    int64_t rows[2] = {0, 2};
    tw_tensor inputs[2] = {{x, TW_TYPE_FLOAT32, 2, {3, 16}}, {rows, TW_TYPE_INT64, 1, {2}}};
    tw_tensor negated, result;
    net_model *net;
    other_model *other;
    for (int i = 0; i < 3 * 16; i++) x[i] = 2;
    if (count != 3 || net_open(paths[1], 2, &net) || other_open(paths[2], 2, &other)) return 1;
    if (other_run(other, inputs, &negated)) return 2;
    inputs[0] = negated;
    if (net_run(net, inputs, &result)) return 3;
    printf("%g\n", *(float *)result.data);
    other_free(&negated);
    net_free(&result);
    other_close(other);
    net_close(net);
    return 0;
}
