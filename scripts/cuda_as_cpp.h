// Lets clang-tidy, which does not know CUDA 13, read .cu files as plain C++.

#ifndef LOSSD_SCRIPTS_CUDA_AS_CPP_H_
#define LOSSD_SCRIPTS_CUDA_AS_CPP_H_

#include <cuda_runtime_api.h>
#include <device_launch_parameters.h>

#include <cmath>

#define __launch_bounds__(...)

void __syncthreads();
void __syncwarp();
int __any_sync(unsigned, int);
int __ffs(int);
int __popc(unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned);
float __expf(float) noexcept;
float __fmaf_rn(float, float, float);
unsigned __match_any_sync(unsigned, int);
long long atomicMin(long long*, long long);
unsigned long long atomicAdd(unsigned long long*, unsigned long long);
template <class T>
void __stcs(T*, T);
template <class T>
void __stwb(T*, T);
template <class T>
T __shfl_sync(unsigned, T, int);
template <class T>
T __shfl_up_sync(unsigned, T, unsigned);
template <class T>
T __shfl_xor_sync(unsigned, T, int);

#endif  // LOSSD_SCRIPTS_CUDA_AS_CPP_H_
