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
    int64_t sortable_steps, sorting_offset;  // The offset in the arena is 0 if they are not sorted.
} Step;

typedef struct {
    int64_t rows, columns, task_rows, tile_rows, tile_columns, row_tasks, threads;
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

typedef struct Launch {
    const Plan *plan;
    const Kernel *kernel;
    const int64_t *bases;
    int64_t first_trip, last_trip;
    void (*run)(const struct Launch *, int64_t thread, int64_t task);
    Share *shares;
} Launch;

// A scatter's steps are cut into a chunk for each thread. Within a chunk, `order` has them by the
// task that owns their destination, and `starts` says where each task's begin.
typedef struct {
    int64_t *order, *owners, *starts;
} Sorting;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static void find_arguments(int64_t *args, const Launch *launch, const Step *step, int64_t thread,
                           int64_t task, int64_t trip, const Tile *tile) {
    for (int64_t i = 0; i < step->argument_count; i++) {
        const Argument *a = &launch->plan->arguments[step->first_argument + i];
        int64_t base = a->slot == SCALARS ? (int64_t)launch->bases : launch->bases[a->slot];
        // An empty tensor has no address, but one element may be read before a fault is seen.
        if (!base && a->slot != NOTHING) base = launch->bases[ARENA];
        args[i] = base + a->offset + thread * a->per_thread + task * a->per_task +
                  trip * a->per_trip - tile->begin * a->per_row - tile->column_begin * a->per_column;
    }
}

static Sorting sorting_of(const Launch *launch, const Step *step, int64_t chunk) {
    int64_t *order = (int64_t *)(launch->bases[ARENA] + step->sorting_offset);
    int64_t *owners = order + step->sortable_steps, *starts = owners + step->sortable_steps;
    return (Sorting){order, owners, starts + chunk * (launch->kernel->row_tasks + 1)};
}

// A counting sort. It is stable, so each row gets its terms in the same order as without it.
static void sort_chunk(const Launch *launch, int64_t thread, int64_t chunk) {
    const Kernel *kernel = launch->kernel;
    for (int64_t n = kernel->first_step; n < kernel->first_step + kernel->step_count; n++) {
        const Step *step = &launch->plan->steps[n];
        if (!step->sorting_offset) continue;
        Sorting s = sorting_of(launch, step, chunk);
        int64_t first = step->sortable_steps * chunk / kernel->threads;
        int64_t last = step->sortable_steps * (chunk + 1) / kernel->threads;
        Tile tile = {.step = n + 1, .status = (Status *)launch->bases[ARENA]};
        tile.selection = (Selection){first, last, 0, s.owners};
        int64_t args[step->argument_count + 1];
        find_arguments(args, launch, step, thread, 0, 0, &tile);
        step->nest(args, &tile);

        for (int64_t task = 0; task <= kernel->row_tasks; task++) s.starts[task] = 0;
        for (int64_t i = first; i < last; i++)
            s.starts[s.owners[i] /= kernel->task_rows * step->steps_per_row]++;
        for (int64_t task = 0, end = first; task <= kernel->row_tasks; task++)
            s.starts[task] = end += s.starts[task];
        for (int64_t i = last; i-- > first;) s.order[--s.starts[s.owners[i]]] = i;
    }
}

static int has_partial_result(const Launch *launch, const Step *step) {
    for (int64_t i = 0; i < step->argument_count; i++)
        if (launch->plan->arguments[step->first_argument + i].per_task) return 1;
    return 0;
}

static void run_tile(const Launch *launch, int64_t thread, int64_t task, int64_t trip,
                     const Tile *rows) {
    const Kernel *kernel = launch->kernel;
    Tile tile = *rows;
    for (int64_t n = kernel->first_step; n < kernel->first_step + kernel->step_count; n++) {
        const Step *step = &launch->plan->steps[n];
        // A nest that tiles do not cut would run whole, on scratch that this tile never wrote.
        if (rows->begin == rows->end && !has_partial_result(launch, step)) continue;
        int64_t args[step->argument_count + 1];
        find_arguments(args, launch, step, thread, task, trip, rows);
        tile.begin = rows->begin * step->steps_per_row;
        tile.end = rows->end * step->steps_per_row;
        tile.step = n + 1;
        if (!step->sorting_offset) {
            tile.selection = (Selection){0, step->sortable_steps, 0, 0};
            step->nest(args, &tile);
            continue;
        }
        for (int64_t chunk = 0; chunk < kernel->threads; chunk++) {
            Sorting s = sorting_of(launch, step, chunk);
            tile.selection = (Selection){s.starts[task], s.starts[task + 1], s.order, 0};
            step->nest(args, &tile);
        }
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
            run_tile(launch, thread, task, trip, &tile);
        tile.begin = tile.end;
        tile.is_first = 0;
    } while (tile.begin < end);
}

// A thread starts on its own share, which its cache holds from the kernel before, then helps.
static void take_tasks(void *data) {
    const Launch *launch = data;
    int64_t threads = launch->kernel->threads, thread = launch->plan->thread_number();
    if (thread >= threads) return;
    for (int64_t n = 0; n < threads; n++) {
        Share *share = &launch->shares[(thread + n) % threads];
        while (__atomic_load_n(&share->next, __ATOMIC_RELAXED) < share->end) {
            int64_t task = __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED);
            if (task < share->end) launch->run(launch, thread, task);
        }
    }
}

// The team is always whole: GNU OpenMP ends the threads that a smaller one leaves out.
static void parallel_for(Launch *launch, int64_t tasks) {
    const Plan *plan = launch->plan;
    int64_t threads = launch->kernel->threads;
    if (threads < 2 || !plan->parallel || tasks < 2) {
        for (int64_t task = 0; task < tasks; task++) launch->run(launch, 0, task);
        return;
    }
    Share shares[threads];
    for (int64_t n = 0; n < threads; n++)
        shares[n] = (Share){tasks * n / threads, tasks * (n + 1) / threads};
    launch->shares = shares;
    plan->parallel(take_tasks, launch, plan->threads, 0);
}

static void run_kernel(Launch *launch) {
    const Kernel *kernel = launch->kernel;
    int64_t sorts = 0;
    for (int64_t n = 0; n < kernel->step_count; n++)
        sorts |= launch->plan->steps[kernel->first_step + n].sorting_offset;
    launch->run = sort_chunk;
    if (sorts) parallel_for(launch, kernel->threads);
    int64_t column_tasks = (kernel->columns + kernel->tile_columns - 1) / kernel->tile_columns;
    launch->run = run_task;
    parallel_for(launch, kernel->row_tasks * column_tasks);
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
                run_kernel(&(Launch){plan, kernel, bases, trip, trip + at_once, 0, 0});
    }
    return status->step != 0;
}
