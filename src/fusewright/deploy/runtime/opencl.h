/* The little of OpenCL 1.2 that the host uses, so that building needs none of its headers. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef void *cl; /* a platform, device, context, queue, program, kernel or buffer */

enum {
    CL_DEVICE_TYPE_GPU = 1 << 2,
    CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT = 1 << 7,
    CL_MEM_READ_WRITE = 1 << 0,
    CL_DEVICE_TYPE = 0x1000,
    CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004,
    CL_DEVICE_SINGLE_FP_CONFIG = 0x101B,
    CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
    CL_DEVICE_NAME = 0x102B,
    CL_DEVICE_DOUBLE_FP_CONFIG = 0x1032,
    CL_PROGRAM_BUILD_LOG = 0x1183,
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
    CL_OUT_OF_HOST_MEMORY = -6,
    CL_INVALID_BUFFER_SIZE = -61,
};
#define CL_DEVICE_TYPE_ALL 0xFFFFFFFFu

#define TRANSFER (cl, cl, uint32_t, size_t, size_t, const void *, uint32_t, const cl *, cl *)
#define OPENCL_FUNCTIONS(F)                                                                      \
    F(int, GetPlatformIDs, (uint32_t, cl *, uint32_t *))                                         \
    F(int, GetDeviceIDs, (cl, uint64_t, uint32_t, cl *, uint32_t *))                             \
    F(int, GetDeviceInfo, (cl, uint32_t, size_t, void *, size_t *))                              \
    F(cl, CreateContext, (const intptr_t *, uint32_t, const cl *, void *, void *, int *))        \
    F(cl, CreateCommandQueue, (cl, cl, uint64_t, int *))                                         \
    F(cl, CreateProgramWithSource, (cl, uint32_t, const char *const *, const size_t *, int *))   \
    F(int, BuildProgram, (cl, uint32_t, const cl *, const char *, void *, void *))               \
    F(int, GetProgramBuildInfo, (cl, cl, uint32_t, size_t, void *, size_t *))                    \
    F(cl, CreateKernel, (cl, const char *, int *))                                               \
    F(cl, CreateBuffer, (cl, uint64_t, size_t, void *, int *))                                   \
    F(int, SetKernelArg, (cl, uint32_t, size_t, const void *))                                   \
    F(int, EnqueueNDRangeKernel, (cl, cl, uint32_t, const size_t *, const size_t *,              \
                                  const size_t *, uint32_t, const cl *, cl *))                   \
    F(int, EnqueueWriteBuffer, TRANSFER)                                                         \
    F(int, EnqueueReadBuffer, TRANSFER)                                                          \
    F(int, Finish, (cl))                                                                         \
    F(int, ReleaseMemObject, (cl))                                                               \
    F(int, ReleaseKernel, (cl))                                                                  \
    F(int, ReleaseProgram, (cl))                                                                 \
    F(int, ReleaseCommandQueue, (cl))                                                            \
    F(int, ReleaseContext, (cl))

#define MEMBER(result, name, parameters) result(*name) parameters;
typedef struct { OPENCL_FUNCTIONS(MEMBER) } opencl_api;
