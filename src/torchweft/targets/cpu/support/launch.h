// What a generated nest and the code that launches it agree on.
#pragma once

#include <stdint.h>

// The first fault of a run. `step` counts nests from one, so zero means that there was none.
typedef struct {
    int64_t step, fault, value, extent;
} Status;

// What one call walks of a sortable scatter's outer loop: the steps from `first` to `last`, or
// those at these places in `order`. Given `owners`, it only notes there the row that each one writes.
typedef struct {
    int64_t first, last;
    const int64_t *order;
    int64_t *owners;
} Selection;

typedef struct {
    int64_t begin, end, column_begin, column_end;
    int64_t is_first;  // of its task: a partial result starts afresh
    int64_t step;
    Status *status;
    void *workspace;
    Selection selection;
} Tile;

// Each argument is an address or a size.
typedef void Nest(const int64_t *args, const Tile *tile);
