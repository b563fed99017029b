/* What PRIMME would take from system libraries, supplied at run time instead: BLAS and LAPACK by
 * SciPy (library.py), CUDA and cuBLAS by CuPy (device.py). */

#include "cuda_runtime.h"

/* Every argument of a Fortran routine is a pointer, so only their number matters. */
#define LIST4(T) T a, T b, T c, T d
#define LIST5(T) LIST4(T), T e
#define LIST6(T) LIST5(T), T f
#define LIST8(T) LIST6(T), T g, T h
#define LIST9(T) LIST8(T), T i
#define LIST10(T) LIST9(T), T j
#define LIST11(T) LIST10(T), T k
#define LIST12(T) LIST11(T), T l
#define LIST13(T) LIST12(T), T m
#define LIST14(T) LIST13(T), T n
#define LIST20(T) LIST14(T), T o, T p, T q, T r, T s, T t
#define LIST23(T) LIST20(T), T u, T v, T w

#define ROUTINES(X)                                                                      \
    X(daxpy, 6) X(dcopy, 5) X(dgemm, 13) X(dgemv, 11) X(dscal, 4) X(dsymm, 12)           \
    X(dsymv, 10) X(dtrmm, 11) X(dtrsm, 11) X(dgesvd, 14) X(dgetrf, 6) X(dgetrs, 9)       \
    X(dlarnv, 4) X(dpotrf, 5) X(dsyevx, 20) X(dsygvx, 23) X(dsytrf, 8) X(dsytrs, 9)

#define FORWARD(name, count)                              \
    void (*fulqrum_gpu_##name)(LIST##count(void *));      \
    void name##_(LIST##count(void *)) { fulqrum_gpu_##name(LIST##count()); }
ROUTINES(FORWARD)

double (*fulqrum_gpu_ddot)(LIST5(void *));
double ddot_(LIST5(void *)) { return fulqrum_gpu_ddot(LIST5()); }

/* The names whose pointers the loader must fill. */
#define NAME(name, count) " " #name
const char *fulqrum_gpu_routines = "ddot" ROUTINES(NAME);

const int fulqrum_gpu_bridge_version = BRIDGE_VERSION;

/* The device is per thread, since in-process ranks solve side by side. */
typedef void (*Hook)(const char *, double, double, const int64_t *, int, int *failed);
static __thread Hook hook;
__thread int fulqrum_gpu_slab_rows;

void fulqrum_gpu_set_device(Hook new_hook, int slab_rows) {
    hook = new_hook;
    fulqrum_gpu_slab_rows = slab_rows;
}

int fulqrum_gpu_request(const char *name, double alpha, double beta, const int64_t *words, int n) {
    int failed = 1;
    if (hook) hook(name, alpha, beta, words, n, &failed);
    return failed;
}
