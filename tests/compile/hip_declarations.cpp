// Compiles only if what kmint declares of HIP, hipRTC and the code object manager agrees with their headers.
#define __HIP_PLATFORM_AMD__
#include <amd_comgr/amd_comgr.h>
#include <hip/hip_runtime_api.h>

#include <atomic>
#include <type_traits>

using std::atomic_bool; // <stdatomic.h> does this only from C++23 on

#define _Alignas alignas
#include "backend/hip_api.h"
#include "backend/rtc.h"

// A type as kmint spells it: an enum is an int, a handle is a void pointer, and const does not matter.
template <typename T> struct plain {
    using type = std::conditional_t<
        std::is_enum_v<T> && sizeof(std::conditional_t<std::is_enum_v<T>, T, char>) == sizeof(int), int, T>;
};
template <typename T> using plain_t = typename plain<std::remove_const_t<T>>::type;
template <typename T> struct plain<T *> {
    using type = std::conditional_t<std::is_class_v<T>, void, plain_t<T>> *;
};
template <> struct plain<hipDeviceProp_tR0600 *> { using type = km_hip_properties *; };
template <> struct plain<km_hip_properties *> { using type = km_hip_properties *; };
template <typename R, typename... A> struct plain<R (*)(A...)> {
    using type = plain_t<R> (*)(plain_t<A>...);
};

#define SAME_CALL(ours, theirs)                                                                              \
    static_assert(std::is_same_v<plain_t<decltype(ours)>, plain_t<decltype(&theirs)>>)

SAME_CALL(km_hip_api::init, hipInit);
SAME_CALL(km_hip_api::version, hipRuntimeGetVersion);
SAME_CALL(km_hip_api::error_name, hipGetErrorName);
SAME_CALL(km_hip_api::device, hipGetDevice);
SAME_CALL(km_hip_api::properties, hipGetDevicePropertiesR0600);
SAME_CALL(km_hip_api::exchange_capture_mode, hipThreadExchangeStreamCaptureMode);
SAME_CALL(km_hip_api::module_load, hipModuleLoadData);
SAME_CALL(km_hip_api::module_unload, hipModuleUnload);
SAME_CALL(km_hip_api::module_function, hipModuleGetFunction);
SAME_CALL(km_hip_api::launch, hipModuleLaunchKernel);

// A full ROCm has this header, but Triton's copy of the others does not.
#if __has_include(<hip/hiprtc.h>)
#include <hip/hiprtc.h>
SAME_CALL(km_rtc::error_text, hiprtcGetErrorString);
SAME_CALL(km_rtc::create, hiprtcCreateProgram);
SAME_CALL(km_rtc::destroy, hiprtcDestroyProgram);
SAME_CALL(km_rtc::compile, hiprtcCompileProgram);
SAME_CALL(km_rtc::log_size, hiprtcGetProgramLogSize);
SAME_CALL(km_rtc::log, hiprtcGetProgramLog);
SAME_CALL(km_rtc::code_size, hiprtcGetCodeSize);
SAME_CALL(km_rtc::code, hiprtcGetCode);
static_assert(HIPRTC_SUCCESS == 0);
static_assert(int(KM_RTC_OUT_OF_MEMORY) == HIPRTC_ERROR_OUT_OF_MEMORY);
static_assert(int(KM_RTC_INVALID_OPTION) == HIPRTC_ERROR_INVALID_OPTION);
#endif

SAME_CALL(km_comgr_api::isa_count, amd_comgr_get_isa_count);
SAME_CALL(km_comgr_api::isa_name, amd_comgr_get_isa_name);

static_assert(hipSuccess == 0 && AMD_COMGR_STATUS_SUCCESS == 0);
static_assert(int(KM_HIP_CAPTURE_RELAXED) == hipStreamCaptureModeRelaxed);
static_assert(HIP_VERSION / 10000000 == HIP_VERSION_MAJOR && HIP_VERSION / 100000 % 100 == HIP_VERSION_MINOR);

#define SAME_FIELD(ours, theirs)                                                                             \
    static_assert(offsetof(km_hip_properties, ours) == offsetof(hipDeviceProp_tR0600, theirs) &&             \
                  std::is_same_v<decltype(km_hip_properties::ours), decltype(hipDeviceProp_tR0600::theirs)>)

SAME_FIELD(name, name);
SAME_FIELD(compute_units, multiProcessorCount);
SAME_FIELD(architecture, gcnArchName);
static_assert(sizeof(km_hip_properties) == sizeof(hipDeviceProp_tR0600));
static_assert(alignof(km_hip_properties) == alignof(hipDeviceProp_tR0600));
