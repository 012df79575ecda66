// Runs a plan: kernels in order, each as tasks that threads take, each task as tiles of nests.
// The tables come from tables.py, whose field order is that of the structures here.
#include "launch.h"

// bases[slot] + offset, moved to the part of a buffer for a thread, a task, a tile or a trip.
typedef struct {
    int64_t slot, offset, per_thread, per_task, per_row, per_column, per_trip;
} Argument;

typedef struct {
    Nest *nest;
    int64_t steps_per_row, first_argument, argument_count;
} Step;

typedef struct {
    int64_t rows, columns, task_rows, tile_rows, tile_columns, row_tasks, is_parallel;
    int64_t first_step, step_count;
    int64_t trips, body_length;  // The first kernel of a loop's body runs the others, which have 0.
} Kernel;

// GOMP_parallel's signature. PyTorch's own threads run us, and we link no OpenMP library.
typedef void Parallel(void (*work)(void *), void *data, unsigned threads, unsigned flags);

typedef struct {
    Parallel *parallel;
    int (*thread_number)(void);
    int64_t threads, workspace_offset, workspace_bytes;
    const Kernel *kernels;
    const Step *steps;
    const Argument *arguments;
} Plan;

// The arena starts with the status. Slot SCALARS is the table of bases itself.
enum { NOTHING, SCALARS, ARENA };

typedef struct {
    _Alignas(64) int64_t next;
    int64_t end;
} Share;

typedef struct {
    const Plan *plan;
    const Kernel *kernel;
    const int64_t *bases;
    int64_t first_trip, last_trip;
    Share *shares;
} Launch;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void run_tile(const Launch *launch, int64_t thread, int64_t task, int64_t trip, Tile tile) {
    const Plan *plan = launch->plan;
    int64_t begin = tile.begin, end = tile.end;
    for (int64_t n = 0; n < launch->kernel->step_count; n++) {
        const Step *step = &plan->steps[launch->kernel->first_step + n];
        int64_t args[step->argument_count + 1];
        for (int64_t i = 0; i < step->argument_count; i++) {
            const Argument *a = &plan->arguments[step->first_argument + i];
            int64_t base = a->slot == SCALARS ? (int64_t)launch->bases : launch->bases[a->slot];
            // An empty tensor has no address, but one element may be read before a fault is seen.
            if (!base && a->slot != NOTHING) base = launch->bases[ARENA];
            args[i] = base + a->offset + thread * a->per_thread + task * a->per_task +
                      trip * a->per_trip - begin * a->per_row - tile.column_begin * a->per_column;
        }
        tile.begin = begin * step->steps_per_row;
        tile.end = end * step->steps_per_row;
        tile.step = step - plan->steps + 1;
        step->nest(args, &tile);
    }
}

static void run_task(const Launch *launch, int64_t thread, int64_t task) {
    const Kernel *kernel = launch->kernel;
    char *arena = (char *)launch->bases[ARENA];
    int64_t begin = least(task % kernel->row_tasks * kernel->task_rows, kernel->rows);
    int64_t end = least(begin + kernel->task_rows, kernel->rows);
    int64_t column = task / kernel->row_tasks * kernel->tile_columns;
    Tile tile = {
        .begin = begin,
        .column_begin = column,
        .column_end = least(column + kernel->tile_columns, kernel->columns),
        .is_first = 1,
        .status = (Status *)arena,
        .workspace = arena + launch->plan->workspace_offset + thread * launch->plan->workspace_bytes,
    };
    do {  // A task with no rows still has a partial result to start.
        tile.end = least(tile.begin + kernel->tile_rows, end);
        for (int64_t trip = launch->first_trip; trip < launch->last_trip; trip++)
            run_tile(launch, thread, task, trip, tile);
        tile.begin = tile.end;
        tile.is_first = 0;
    } while (tile.begin < end);
}

// A thread starts on its own share, which its cache holds from the kernel before, then helps.
static void take_tasks(void *data) {
    const Launch *launch = data;
    int64_t threads = launch->plan->threads, thread = launch->plan->thread_number();
    for (int64_t n = 0; n < threads; n++) {
        Share *share = &launch->shares[(thread + n) % threads];
        while (__atomic_load_n(&share->next, __ATOMIC_RELAXED) < share->end) {
            int64_t task = __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED);
            if (task < share->end) run_task(launch, thread, task);
        }
    }
}

static void parallel_for(Launch *launch) {
    const Plan *plan = launch->plan;
    const Kernel *kernel = launch->kernel;
    int64_t column_tasks = (kernel->columns + kernel->tile_columns - 1) / kernel->tile_columns;
    int64_t tasks = kernel->row_tasks * column_tasks;
    if (!kernel->is_parallel || !plan->parallel || tasks < 2) {
        for (int64_t task = 0; task < tasks; task++) run_task(launch, 0, task);
        return;
    }
    Share shares[plan->threads];
    for (int64_t n = 0; n < plan->threads; n++)
        shares[n] = (Share){tasks * n / plan->threads, tasks * (n + 1) / plan->threads};
    launch->shares = shares;
    plan->parallel(take_tasks, launch, plan->threads, 0);
}

// Runs kernels [first, last). Stops after one that faults, and returns whether one did.
int weft_run(const Plan *plan, const int64_t *bases, int first, int last) {
    Status *status = (Status *)bases[ARENA];
    status->step = 0;
    for (int n = first; n < last && !status->step; n++) {
        const Kernel *body = &plan->kernels[n];
        // The tiles of one kernel never meet, so if it is the whole body each runs ahead alone.
        int64_t at_once = body->body_length > 1 ? 1 : body->trips;
        for (int64_t trip = 0; trip < body->trips && !status->step; trip += at_once)
            for (const Kernel *kernel = body; kernel < body + body->body_length; kernel++)
                parallel_for(&(Launch){plan, kernel, bases, trip, trip + at_once, 0});
    }
    return status->step != 0;
}
