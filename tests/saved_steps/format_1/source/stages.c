// One call of the step: the host's arithmetic, and the order of the kernels.
#include <stdio.h>

#include "launch.c"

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

// Python's arithmetic on 64-bit numbers. Where Python would raise, `trouble` says why.
#include <math.h>

#define HELPER static __attribute__((unused))

static _Thread_local const char *trouble;

HELPER int troubled(const char *cause) {
    if (!trouble) trouble = cause;
    return 0;
}

#define CHECKED(name, operation)                                                    \
    HELPER int64_t name(int64_t a, int64_t b) {                                     \
        return operation(a, b, &a) ? troubled("an integer that overflows") : a;     \
    }
CHECKED(add_int, __builtin_add_overflow)
CHECKED(subtract_int, __builtin_sub_overflow)
CHECKED(multiply_int, __builtin_mul_overflow)

HELPER int64_t max_int(int64_t a, int64_t b) { return b > a ? b : a; }
HELPER int64_t min_int(int64_t a, int64_t b) { return b < a ? b : a; }
HELPER int64_t absolute_int(int64_t a) { return a < 0 ? subtract_int(0, a) : a; }

HELPER int64_t floor_divide_int(int64_t a, int64_t b) {
    if (b == 0) return troubled("a division by zero");
    return b == -1 ? subtract_int(0, a) : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

HELPER int64_t modulo_int(int64_t a, int64_t b) { return a - floor_divide_int(a, b) * b; }

HELPER int64_t power_int(int64_t a, int64_t n) {
    if (n <= 0) return n ? troubled("an integer to a negative power") : 1;
    int64_t half = power_int(a, n / 2);
    return multiply_int(multiply_int(half, half), n % 2 ? a : 1);
}

HELPER double add_float(double a, double b) { return a + b; }
HELPER double subtract_float(double a, double b) { return a - b; }
HELPER double multiply_float(double a, double b) { return a * b; }
HELPER double max_float(double a, double b) { return b > a ? b : a; }
HELPER double min_float(double a, double b) { return b < a ? b : a; }
HELPER double absolute_float(double a) { return fabs(a); }
HELPER double divide(double a, double b) { return b == 0 ? troubled("a division by zero") : a / b; }

HELPER double modulo_float(double a, double b) {
    if (b == 0) return troubled("a division by zero");
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

// Taking the remainder away leaves a multiple of `b`, but for rounding.
HELPER double floor_divide_float(double a, double b) {
    return rint(divide(a - modulo_float(a, b), b));
}

// Operands are volatile, or the compiler might round in its own way where it knows one of them.
HELPER double power_float(volatile double a, volatile double b) {
    double result = pow(a, b);
    int is_lost = !isfinite(result) && isfinite(a) && isfinite(b);
    return is_lost ? troubled("a power with no finite real value") : result;
}

HELPER double maths(double function(double), volatile double x) {
    double result = function(x);
    int is_lost = isnan(result) ? !isnan(x) : isinf(result) && isfinite(x);
    return is_lost ? troubled("a function outside its domain or range") : result;
}

HELPER int64_t integer(double x) {
    return fabs(x) < 0x1p63 ? (int64_t)x : troubled("a float that is no 64-bit integer");
}

HELPER double widen_bfloat16(uint16_t bits) {
    return (union { uint32_t bits; float value; }){(uint32_t)bits << 16}.value;
}

HELPER double widen_float16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                 : ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

#define AT(type, entry) (*(type *)entries[entry])

typedef struct {
    int failure;
    const char *message;
} Fault;

// Kernels with no call to PyTorch between them. `faults` has a list for each of their steps.
typedef struct {
    Plan plan;
    int kernel_count;
    const Fault *const *faults;
} Segment;

static int fail(char *message, int failure, const char *text) {
    snprintf(message, MESSAGE_BYTES, "%s", text);
    return failure;
}

static int fail_in_arithmetic(char *message) {
    snprintf(message, MESSAGE_BYTES, "its arithmetic on Python numbers met %s", trouble);
    return CANNOT_RUN;
}

static int fail_in_kernel(char *message, const Fault *fault, const Status *status) {
    char *end = message + MESSAGE_BYTES - 32;
    for (const char *text = fault->message; *text && message < end;) {
        int is_value = !strncmp(text, "{value}", 7), is_extent = !strncmp(text, "{extent}", 8);
        if (is_value || is_extent) {
            long long number = is_value ? status->value : status->extent;
            message += sprintf(message, "%lld", number);
            text = strchr(text, '}') + 1;
        } else {
            *message++ = *text++;
        }
    }
    *message = 0;
    return fault->failure;
}

// The work is cut into the tasks that it was saved with. Fewer threads only take more of them.
static _Thread_local const Threads *team;

static void run_on_team(void (*work)(void *), void *data, unsigned threads, unsigned flags) {
    team->parallel(work, data, least(threads, team->most), flags);
}

HELPER int run(const Segment *segment, void *const *entries, const Threads *threads,
               char *message) {
    int64_t bases[ARENA + 46] = {0};
    for (int n = 0; n < 46; n++) bases[ARENA + n] = (int64_t)entries[n];
    Plan plan = segment->plan;
    plan.parallel = threads->parallel ? run_on_team : 0;
    plan.thread_number = threads->number;
    team = threads;
    if (!weft_run(&plan, bases, 0, segment->kernel_count)) return 0;
    const Status *status = (const Status *)bases[ARENA];
    return fail_in_kernel(message, &segment->faults[status->step - 1][status->fault], status);
}

#define RUN(segment)                                                                        \
    do {                                                                                    \
        int failure = trouble ? fail_in_arithmetic(message)                                 \
                              : run(&segment, entries, threads, message);                   \
        if (failure) return failure;                                                        \
    } while (0)

#define REQUIRE(condition, text) \
    if (!(condition)) return fail(message, CANNOT_RUN, text)

Nest nest_dfc4f00271ca328d;
Nest nest_278957fbbe01abdb;
Nest nest_b90fc581a4daec19;
Nest nest_4335a08a4ef5b3c9;
Nest nest_f6eb79938cd38ef3;
Nest nest_647e90ac6815b8d0;
Nest nest_93d95915dc81f21a;
Nest nest_43da39129421fe2c;
Nest nest_1ac515e87f681b6b;
Nest nest_ac19898b9a3e146d;

static const Segment segment0 = {
    {
        0, 0, 2, 64, 1572864,
        (const Kernel[]){
            {4, 1, 4, 4, 1, 1, 0, 0, 1},
        },
        (const Step[]){
            {nest_dfc4f00271ca328d, 1, 0, 5},
        },
        (const Argument[]){
            {28, 0, 0, 0, 0, 0},
            {29, 0, 0, 0, 0, 0},
            {21, 0, 0, 0, 0, 0},
            {5, 0, 0, 0, 0, 0},
            {27, 0, 0, 0, 0, 0},
        },
    },
    1,
    (const Fault *const[]){
        0,
    },
};

static const Segment segment1 = {
    {
        0, 0, 2, 64, 1572864,
        (const Kernel[]){
            {1, 1, 1, 1, 1, 1, 0, 0, 1},
        },
        (const Step[]){
            {nest_278957fbbe01abdb, 1, 0, 2},
        },
        (const Argument[]){
            {30, 0, 0, 0, 0, 0},
            {32, 0, 0, 0, 0, 0},
        },
    },
    1,
    (const Fault *const[]){
        0,
    },
};

static const Segment segment2 = {
    {
        0, 0, 2, 128, 1572864,
        (const Kernel[]){
            {1, 1, 1, 1, 1, 1, 0, 0, 6},
            {1, 1, 1, 1, 1, 1, 0, 6, 2},
        },
        (const Step[]){
            {nest_b90fc581a4daec19, 1, 0, 2},
            {nest_4335a08a4ef5b3c9, 1, 2, 3},
            {nest_f6eb79938cd38ef3, 12, 5, 1},
            {nest_647e90ac6815b8d0, 1, 6, 3},
            {nest_93d95915dc81f21a, 12, 9, 3},
            {nest_43da39129421fe2c, 3, 12, 4},
            {nest_1ac515e87f681b6b, 1, 16, 1},
            {nest_ac19898b9a3e146d, 3, 17, 10},
        },
        (const Argument[]){
            {33, 0, 0, 0, 0, 0},
            {2, 3145856, 128, 0, 4, 0},
            {32, 0, 0, 0, 0, 0},
            {2, 3145856, 128, 0, 4, 0},
            {34, 0, 0, 0, 0, 0},
            {2, 3145856, 128, 0, 48, 0},
            {31, 0, 0, 0, 0, 0},
            {30, 0, 0, 0, 0, 0},
            {2, 3145856, 128, 0, 48, 0},
            {35, 0, 0, 0, 0, 0},
            {21, 0, 0, 0, 0, 0},
            {2, 3145920, 128, 0, 48, 0},
            {36, 0, 0, 0, 0, 0},
            {2, 3145920, 128, 0, 48, 0},
            {2, 3145856, 128, 0, 48, 0},
            {2, 64, 0, 0, 0, 0},
            {6, 0, 0, 0, 0, 0},
            {37, 0, 0, 0, 0, 0},
            {38, 0, 0, 0, 0, 0},
            {39, 0, 0, 0, 0, 0},
            {40, 0, 0, 0, 0, 0},
            {41, 0, 0, 0, 0, 0},
            {42, 0, 0, 0, 0, 0},
            {2, 64, 0, 0, 0, 0},
            {7, 0, 0, 0, 0, 0},
            {8, 0, 0, 0, 0, 0},
            {5, 0, 0, 0, 0, 0},
        },
    },
    2,
    (const Fault *const[]){
        0,
        0,
        0,
        (const Fault[]){
            {RUNTIME_ERROR, "index {value} is out of bounds for a dimension of size {extent}"},
        },
        0,
        0,
        0,
        0,
    },
};

int weft_check(void *const *entries, char *message) {
    trouble = 0;
    AT(int64_t, 8) = ((int64_t)AT(int64_t, 7));
    AT(double, 10) = ((double)AT(double, 9));
    AT(double, 12) = ((double)AT(double, 11));
    AT(double, 14) = ((double)AT(double, 13));
    AT(double, 16) = ((double)AT(double, 15));
    AT(double, 18) = ((double)AT(double, 17));
    AT(double, 21) = ((double)AT(double, 20));
    AT(double, 22) = ((double)AT(float, 4));
    AT(double, 23) = ((double)(float)(double)((double)AT(double, 22)));
    AT(double, 24) = ((double)(float)(double)add_float((0x1.0000000000000p+0), ((double)AT(double, 23))));
    REQUIRE((((double)AT(double, 18)) == (0x0.0p+0)), "Adam.param_groups[0]['weight_decay'] left the range in which it takes the branch that was saved. Only the live step can compile itself anew");
    REQUIRE((((double)AT(double, 12)) >= (0x0.0p+0)), "Adam.param_groups[0]['betas'] left the range in which it takes the branch that was saved. Only the live step can compile itself anew");
    REQUIRE((((double)AT(double, 14)) >= (0x0.0p+0)), "Adam.param_groups[0]['betas'] left the range in which it takes the branch that was saved. Only the live step can compile itself anew");
    REQUIRE((add_float((0x1.0000000000000p+0), multiply_float(multiply_int((-1LL), (1LL)), power_float(((double)AT(double, 14)), ((double)AT(double, 24))))) >= (0x0.0p+0)), "Adam.param_groups[0]['betas'] or the optimizer's `step` left the range in which it takes the branch that was saved. Only the live step can compile itself anew");
    return trouble ? fail_in_arithmetic(message) : 0;
}

int weft_stage(int stage, void *const *entries, const Threads *threads, char *message) {
    trouble = 0;
    switch (stage) {
    case 0:
        AT(int64_t, 26) = ((int64_t)AT(int64_t, 1));
        AT(double, 27) = ((double)AT(double, 21));
        RUN(segment0);
        break;
    case 1:
        RUN(segment1);
        break;
    case 2:
        AT(int64_t, 33) = ((int64_t)AT(int64_t, 1));
        AT(double, 34) = ((double)AT(double, 21));
        AT(double, 35) = add_float((0x1.0000000000000p+0), multiply_float(multiply_int((-1LL), (1LL)), ((double)AT(double, 12))));
        AT(double, 36) = ((double)AT(double, 14));
        AT(double, 37) = add_float((0x1.0000000000000p+0), multiply_float(multiply_int((-1LL), (1LL)), ((double)AT(double, 14))));
        AT(double, 38) = multiply_float(multiply_int((-1LL), (1LL)), divide(((double)AT(double, 10)), add_float((0x1.0000000000000p+0), multiply_float(multiply_int((-1LL), (1LL)), power_float(((double)AT(double, 12)), ((double)AT(double, 24)))))));
        AT(double, 39) = power_float(add_float((0x1.0000000000000p+0), multiply_float(multiply_int((-1LL), (1LL)), power_float(((double)AT(double, 14)), ((double)AT(double, 24))))), (0x1.0000000000000p-1));
        AT(double, 40) = ((double)AT(double, 16));
        RUN(segment2);
        copy((char *)entries[41] + 0, (char *)entries[32] + 0, 4, 0, 0, 0, 0);
        AT(double, 42) = ((double)AT(float, 41));
        AT(double, 43) = ((double)AT(double, 42));
        AT(int64_t, 44) = add_int((1LL), ((int64_t)AT(int64_t, 8)));
        AT(int64_t, 45) = add_int((1LL), ((int64_t)AT(int64_t, 8)));
        if (trouble) break;
        AT(int64_t, 7) = ((int64_t)AT(int64_t, 45));
        break;
    }
    return trouble ? fail_in_arithmetic(message) : 0;
}
