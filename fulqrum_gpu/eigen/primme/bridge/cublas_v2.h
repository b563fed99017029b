/* Stands in for the cuBLAS header, in double precision; see cuda_runtime.h. The operation, side,
 * fill and diagonal codes reach cuBLAS as they are, so they have its values. */

#pragma once

#include "cuda_runtime.h"

typedef void *cublasHandle_t;
typedef int cublasStatus_t;
enum { CUBLAS_STATUS_SUCCESS = 0, CUBLAS_STATUS_ALLOC_FAILED = 3, CUBLAS_STATUS_NOT_SUPPORTED = 15 };
typedef enum { CUBLAS_OP_N = 0, CUBLAS_OP_T = 1, CUBLAS_OP_C = 2 } cublasOperation_t;
enum { CUBLAS_SIDE_LEFT = 0, CUBLAS_SIDE_RIGHT = 1 };
enum { CUBLAS_FILL_MODE_LOWER = 0, CUBLAS_FILL_MODE_UPPER = 1 };
enum { CUBLAS_DIAG_NON_UNIT = 0, CUBLAS_DIAG_UNIT = 1 };
typedef enum { CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F } cublasComputeType_t;

#define VALUE(pointer) (*(const double *)(pointer))

#define cublasAxpyEx(handle, n, alpha, alpha_type, x, x_type, incx, y, y_type, incy, type) \
    REQUEST("axpy", VALUE(alpha), 0, n, WORD(x), incx, WORD(y), incy)
#define cublasScalEx(handle, n, alpha, alpha_type, x, x_type, incx, type) \
    REQUEST("scal", VALUE(alpha), 0, n, WORD(x), incx)
#define cublasDotcEx(handle, n, x, x_type, incx, y, y_type, incy, out, out_type, type) \
    REQUEST("dot", 0, 0, n, WORD(x), incx, WORD(y), incy, WORD(out))
#define cublasDgemv(handle, op, m, n, alpha, a, lda, x, incx, beta, y, incy) \
    REQUEST("gemv", VALUE(alpha), VALUE(beta), op, m, n, WORD(a), lda, WORD(x), incx, WORD(y), incy)
#define cublasGemmEx(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, \
                     c_type, ldc, type, algorithm)                                                \
    REQUEST("gemm", VALUE(alpha), VALUE(beta), op_a, op_b, m, n, k, WORD(a), lda, WORD(b), ldb,   \
            WORD(c), ldc)
#define cublasDtrsm(handle, side, fill, op, diagonal, m, n, alpha, a, lda, b, ldb) \
    REQUEST("trsm", VALUE(alpha), 0, side, fill, op, diagonal, m, n, WORD(a), lda, WORD(b), ldb)

/* PRIMME calls this only to convert between precisions, and the library holds just one. */
#define cublasGemmStridedBatchedEx(...) CUBLAS_STATUS_NOT_SUPPORTED
