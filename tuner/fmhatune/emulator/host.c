/* Stands in for the CUDA runtime and tvm-ffi under a kernel's host code, and hands its launches to Python. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

enum { CLUSTER_DIMENSION = 4, PROGRAMMATIC_SERIALIZATION = 6, SHARED_MEMORY_OPT_IN = 97 };

struct Attribute {
  uint32_t id, padding, value[16];
};

struct Config {
  uint32_t grid[3], block[3];
  uint64_t shared;
  void* stream;
  const struct Attribute* attributes;
  uint32_t attribute_count;
};

typedef void (*Launched)(const char* kernel, const uint32_t* grid, const uint32_t* block, const uint32_t* cluster,
                         uint64_t shared, void** params, int programmatic);

/* Packs a tensor map from the arguments of cuTensorMapEncodeTiled. Gives nonzero if they are wrong. */
typedef int (*EncodeMap)(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                         const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides, int interleave,
                         int swizzle, int promotion, int fill);

static _Thread_local Launched launched;
static _Thread_local EncodeMap encode_map;
static _Thread_local char error[1024];

extern int __tvm_ffi_fwd(void* handle, const void* arguments, int32_t count, void* result);

/* Calls the kernel's host code. Gives null, or why it refused its arguments. */
EXPORT const char* call_host(const void* arguments, int32_t count, Launched on_launch, EncodeMap on_encode) {
  uint64_t result[2] = {0, 0};
  launched = on_launch;
  encode_map = on_encode;
  error[0] = 0;
  int status = __tvm_ffi_fwd(0, arguments, count, result);
  return status || error[0] ? error : 0;
}

int _cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes,
                            const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides,
                            int interleave, int swizzle, int promotion, int fill) {
  return encode_map(map, type, rank, address, sizes, strides, box, element_strides, interleave, swizzle, promotion,
                    fill);
}

int _cudaLaunchKernelEx(const struct Config* config, const char* kernel, void** params) {
  uint32_t cluster[3] = {1, 1, 1};
  int programmatic = 0;
  for (uint32_t n = 0; n < config->attribute_count; n++) {
    const struct Attribute* attribute = &config->attributes[n];
    if (attribute->id == CLUSTER_DIMENSION) memcpy(cluster, attribute->value, sizeof cluster);
    if (attribute->id == PROGRAMMATIC_SERIALIZATION) programmatic = attribute->value[0];
  }
  launched(kernel, config->grid, config->block, cluster, config->shared, params, programmatic);
  return 0;
}

/* A kernel's handle is its name. The host code asks for each handle once, and keeps it. */
int _cudaLibraryGetKernel(const char** kernel, void* library, const char* name) {
  *kernel = strdup(name);
  return 0;
}

int cuda_dialect_init_library_once(void** library, void* load_binary, int (*get_kernels)(void** library, int device)) {
  if (*library) return 0;
  int status = get_kernels(library, 0);
  *library = library; /* Any pointer will do to say that it is loaded. */
  return status;
}

void TVMFFIErrorSetRaisedFromCStr(const char* kind, const char* message) {
  snprintf(error, sizeof error, "%s", message);
}

void TVMFFIErrorSetRaisedFromCStrParts(const char* kind, const char** parts, int32_t count) {
  error[0] = 0;
  for (int32_t n = 0; n < count; n++)
    if (parts[n]) strncat(error, parts[n], sizeof error - strlen(error) - 1);
}

void CuteDSLRT_TVMFFISetRaisedCudaError(int code) {
  snprintf(error, sizeof error, "the host code gave CUDA error %d", code);
}
void CuteDSLRT_TVMFFISetRaisedCudaLaunchError(int code) { CuteDSLRT_TVMFFISetRaisedCudaError(code); }

/* The real one ends the process. */
void cuda_dialect_assert_success(int code) {
  if (code) CuteDSLRT_TVMFFISetRaisedCudaError(code);
}

int _cudaDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == SHARED_MEMORY_OPT_IN ? 232448 : 0;
  return 0;
}

int _cuKernelGetAttribute(int* value, int attribute, void* kernel, int device) {
  *value = 0;
  return 0;
}
int _cudaGetDevice(int* device) {
  *device = 0;
  return 0;
}

/* No module is loaded, so the rest have nothing to do. */
void* TVMFFIEnvGetStream(int32_t device_type, int32_t device) { return 0; }
void cuda_dialect_unload_library_once(void) {}
int _cudaSetDevice(void) { return 0; }
int _cudaFuncSetAttribute(void) { return 0; }
int _cudaKernelSetAttributeForDevice(void) { return 0; }
int _cudaLibraryLoadData(void) { return 0; }
