// All that a loader of format 1 asks of the library. `entries` has an address for each entry of the
// manifest. A function returns zero, or a failure that it explains in `message`.
#include <stdint.h>
#include <string.h>

enum { INDEX_ERROR = 1, RUNTIME_ERROR, CANNOT_RUN };
enum { MESSAGE_BYTES = 1024 };

// The types of GOMP_parallel and omp_get_thread_num. With no `parallel`, one thread does it all.
typedef struct {
    void (*parallel)(void (*work)(void *), void *data, unsigned threads, unsigned flags);
    int (*number)(void);
    int64_t most;
} Threads;

// Comes first in each call. It tests what the step assumes of its numbers, and changes no state.
int weft_check(void *const *entries, char *message);

int weft_stage(int stage, void *const *entries, const Threads *threads, char *message);

// Strides are in bytes.
static __attribute__((unused)) void copy(char *to, const char *from, int64_t width, int rank,
                                         const int64_t *shape, const int64_t *to_strides,
                                         const int64_t *from_strides) {
    if (rank == 0)
        memcpy(to, from, width);
    else if (rank == 1 && *to_strides == width && *from_strides == width)
        memcpy(to, from, *shape * width);
    else
        for (int64_t n = 0; n < *shape; n++)
            copy(to + n * *to_strides, from + n * *from_strides, width, rank - 1, shape + 1,
                 to_strides + 1, from_strides + 1);
}

#define SIZES(...) ((const int64_t[]){__VA_ARGS__})
