// As much of CUDA's driver as a worker calls itself.
#include <stdio.h>

int cuInit(unsigned flags) { return 0; }

int cuDeviceGet(int* device, int number) {
  *device = number;
  return 0;
}

int cuDeviceGetName(char* name, int length, int device) {
  snprintf(name, length, "Stand-in GPU");
  return 0;
}
