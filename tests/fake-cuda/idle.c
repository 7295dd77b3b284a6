/* With devices.c alone, this makes a driver that lists GPUs and can do nothing with them. It builds in a second. */
#include "fake.h"

#define REFUSES(name) int name(void) { return NOT_FOUND; }
REFUSES(cuModuleLoadData) REFUSES(cuModuleGetFunction) REFUSES(cuModuleUnload) REFUSES(cuLaunchKernel)
REFUSES(cuMemGetInfo_v2) REFUSES(cuMemAlloc_v2) REFUSES(cuMemFree_v2) REFUSES(cuMemAllocAsync)
REFUSES(cuMemFreeAsync) REFUSES(cuMemHostAlloc) REFUSES(cuMemFreeHost) REFUSES(cuMemsetD8Async)
REFUSES(cuMemcpyHtoDAsync_v2) REFUSES(cuMemcpyDtoHAsync_v2) REFUSES(cuMemcpyDtoDAsync_v2)
REFUSES(cuStreamCreate) REFUSES(cuStreamDestroy_v2) REFUSES(cuStreamSynchronize) REFUSES(cuStreamWaitEvent)
REFUSES(cuStreamBeginCapture_v2) REFUSES(cuStreamEndCapture) REFUSES(cuGraphInstantiateWithFlags)
REFUSES(cuGraphDestroy) REFUSES(cuGraphLaunch) REFUSES(cuGraphExecDestroy) REFUSES(cuEventCreate) REFUSES(cuEventDestroy_v2)
REFUSES(cuEventRecord) REFUSES(cuEventQuery) REFUSES(cuEventSynchronize) REFUSES(cuEventElapsedTime)
