// Trains the classifier that save_step.py saved, with neither Python nor libtorch.
#include <stdio.h>
#include <stdlib.h>

#include "weft_step.h"

enum { BATCHES = 16, BATCH = 64, FEATURES = 2, EPOCHS = 12 };
static const double RATE = 0.02;

static struct {
    float points[BATCHES][BATCH * FEATURES];
    int64_t labels[BATCHES][BATCH];
} data;

static void require(int holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "train: %s\n", complaint);
    exit(1);
}

int main(int argc, char **argv) {
    require(argc == 4, "usage: train DATA STATE NEW_STATE");
    FILE *file = fopen(argv[1], "rb");
    require(file && fread(&data, sizeof data, 1, file), "cannot read the data");
    fclose(file);

    WeftStep *step = weft_step_open(argv[2]);
    require(step != NULL, weft_step_error());
    double *rate = weft_step_state(step, "param_groups.0.lr");
    require(rate != NULL, weft_step_error());

    for (int epoch = 0; epoch < EPOCHS; epoch++) {
        *rate = RATE * (EPOCHS - epoch) / EPOCHS;
        for (int n = 0; n < BATCHES; n++) {
            float loss;
            require(!weft_step_call(step, data.points[n], data.labels[n], &loss), weft_step_error());
            printf("epoch %d loss %.9g\n", epoch, loss);
        }
    }

    require(!weft_step_save(step, argv[3]), weft_step_error());
    weft_step_close(step);
    return 0;
}
