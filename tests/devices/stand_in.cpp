// An accelerator that lives in host memory, registered as torch's PrivateUse1 backend.
// torch runs its backward passes on device threads, and every wait of the host for it is counted.

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

namespace {

using at::Tensor;
using std::optional;

constexpr auto kDeviceType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kDeviceType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

enum Answer { kRead = 0, kRefuse = 1, kHang = 2 };

std::atomic<long> host_reads{0};
std::atomic<long> answer{kRead};
thread_local int running_kernels = 0;  // the CPU fallback copies to the host, which a real kernel would not

void wait_for_device() {
  if (running_kernels) return;
  ++host_reads;
  TORCH_CHECK(answer != kRefuse, "called a synchronizing operation");
  while (answer == kHang) usleep(10000);
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(kDevice); }
  bool isStreamCapturing(const c10::Stream&) const { return false; }  // not virtual in older releases of torch

  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const c10::DeviceIndex) const noexcept override {}
};

struct HostAllocator final : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    void* memory = bytes ? aligned_alloc(64, (bytes + 63) / 64 * 64) : nullptr;
    return {memory, memory, &free, kDevice};
  }
  at::DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* target, const void* source, size_t bytes) const override { memcpy(target, source, bytes); }
} allocator;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  auto memory = allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// The same memory, seen as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::dtype(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool>, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device>, optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.element_size();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

Tensor copy(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.is_cpu() && !source.is_cpu() && !non_blocking) wait_for_device();
  if (target.numel()) {
    at::AutoDispatchBelowADInplaceOrView below_autograd;
    on_host(target).copy_(on_host(source));
  }
  return target;
}

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  if (!target.is_cpu()) resize(target, source.sizes(), {});
  return copy(source, target, false);
}

at::Scalar item(const Tensor& tensor) {
  wait_for_device();
  return on_host(tensor).item();
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Kernel {
    Kernel() { ++running_kernels; }
    ~Kernel() { --running_kernels; }
  } kernel;
  at::native::cpu_fallback(op, stack);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);
REGISTER_ALLOCATOR(kDeviceType, &allocator);
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize);
  library.impl("_copy_from", &copy);
  library.impl("_copy_from_and_resize", &copy_and_resize);
  library.impl("_local_scalar_dense", &item);

  // The fallback copies, so it cannot make views.
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &at::native::view);
  library.impl("unfold", &at::native::unfold);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("view_as_real", &at::native::view_as_real);
  library.impl("view_as_complex", &at::native::view_as_complex);

  // These have a default kernel that raises, which would take precedence over the fallback.
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace

extern "C" long count_host_reads() { return host_reads; }
extern "C" void set_answer(long value) { answer = value; }
