/* Stands in for the CUDA header: each call that PRIMME makes becomes a request to the hook that
 * device.py installs for this thread, where CuPy carries it out. */

#pragma once

#include <stddef.h>
#include <stdint.h>

/* Returns 0 on success. Sizes, strides and addresses all travel as 64-bit words. */
int fulqrum_gpu_request(const char *name, double alpha, double beta, const int64_t *words, int n);

#define WORD(pointer) ((int64_t)(intptr_t)(pointer))
#define REQUEST(name, alpha, beta, ...)                                \
    fulqrum_gpu_request(name, alpha, beta, (int64_t[]){__VA_ARGS__},   \
                        sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))

#define CUDART_VERSION 12000

typedef int cudaError_t;
enum { cudaSuccess };
enum { cudaMemcpyHostToDevice = 1, cudaMemcpyDeviceToHost = 2, cudaMemcpyDeviceToDevice = 3 };
enum { cudaMemoryTypeHost = 1, cudaMemoryTypeDevice = 2 };
typedef enum { CUDA_R_16F, CUDA_R_32F, CUDA_R_64F } cudaDataType_t;
struct cudaPointerAttributes {
    int type;
};

#define cudaMalloc(out, bytes) REQUEST("allocate", 0, 0, WORD(out), bytes)
#define cudaFree(pointer) REQUEST("free", 0, 0, WORD(pointer))
#define cudaDeviceSynchronize() fulqrum_gpu_request("synchronize", 0, 0, NULL, 0)
#define cudaMemcpy2D(to, to_pitch, from, from_pitch, width, height, kind) \
    REQUEST("copy", 0, 0, WORD(to), to_pitch, WORD(from), from_pitch, width, height, kind)
#define cudaMemset2D(to, pitch, byte, width, height) \
    REQUEST("fill", 0, 0, WORD(to), pitch, byte, width, height)

/* PRIMME asks this of the output vectors only, and their kind is what selected the GPU solver. */
#define cudaPointerGetAttributes(out, pointer) ((out)->type = cudaMemoryTypeDevice, cudaSuccess)
