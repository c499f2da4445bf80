// A stand-in for two GPUs. Their tensors live in main memory and run the CPU's kernels, but mixing
// devices is an error. A copy from one that doesn't block arrives only once someone waits for it, and
// until then it is an error to change the source of a copy to one.
//
// With STAND_IN_LOG=FOLDER, each process writes a line to a file there for each `up` or `down` copy, with
// its bytes; for each `wait`; and for each `seed`, with which every minibatch begins.
// With STAND_IN_FAILURE=FILE, the process that can remove FILE has a GPU that fails at its 20th minibatch.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>
#include <unistd.h>

#include <fstream>
#include <mutex>
#include <set>

// Python's torch has loaded the real CUDA kernels, so there it takes the key for other accelerators.
#ifdef FOR_PYTHON
#define BACKEND PrivateUse1
#else
#define BACKEND CUDA
#endif
// These expand BACKEND before libtorch's macros paste it into names.
#define REGISTER_GUARD(backend) C10_REGISTER_GUARD_IMPL(backend, Guard)
#define KERNELS(space, backend) TORCH_LIBRARY_IMPL(space, backend, m)

using namespace at;

namespace {
constexpr DeviceType TYPE = DeviceType::BACKEND;
const DispatchKeySet KEYS(DispatchKey::BACKEND);
constexpr int GPUS = 2, FAILING_MINIBATCH = 20;

std::mutex shared;
// Copies to main memory that have yet to arrive: the target, and the values.
std::vector<std::pair<Tensor, Tensor>> under_way;
// Copies to the device that a real one might yet be making: the source, and what it held.
std::vector<std::pair<Tensor, Tensor>> being_read;
bool has_failed = false;
// A fallback's own copies are none of a real GPU's.
thread_local int fallbacks = 0;

void note(const std::string& line) {
  static const char* folder = getenv("STAND_IN_LOG");
  if (!folder) return;
  std::lock_guard held(shared);
  std::ofstream(folder + ("/" + std::to_string(getpid())), std::ios::app) << line << "\n";
}

void check_health() { TORCH_CHECK(!has_failed, "CUDA error: uncorrectable ECC error encountered"); }

void wait_for_device() {
  check_health();
  note("wait");
  std::lock_guard held(shared);
  for (auto& [target, values] : under_way) memcpy(target.data_ptr(), values.data_ptr(), values.nbytes());
  under_way.clear();
  for (auto& [source, values] : std::exchange(being_read, {})) {
    TORCH_CHECK(!memcmp(source.data_ptr(), values.data_ptr(), values.nbytes()), "memory changed while it was being copied to the GPU");
  }
}

// As on a real GPU, its random numbers are not the CPU's.
Generator& generator() {
  static auto own = at::detail::createCPUGenerator();
  return own;
}

void begin_minibatch() {
  static int begun = 0;
  const char* file = getenv("STAND_IN_FAILURE");
  has_failed |= ++begun == FAILING_MINIBATCH && file && unlink(file) == 0;
  note("seed");
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  static inline thread_local DeviceIndex current = 0;
  DeviceType type() const override { return TYPE; }
  Device exchangeDevice(Device next) const override {
    return Device(TYPE, std::exchange(current, next.has_index() ? next.index() : current));
  }
  Device getDevice() const override { return Device(TYPE, current); }
  void setDevice(Device next) const override { exchangeDevice(next); }
  void uncheckedSetDevice(Device next) const noexcept override { exchangeDevice(next); }
  DeviceIndex deviceCount() const noexcept override { return GPUS; }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device(); }
};
REGISTER_GUARD(BACKEND);

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* start = c10::alloc_cpu(bytes);
    return {start, start, c10::free_cpu, Device(TYPE, Guard::current)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;
REGISTER_ALLOCATOR(TYPE, &memory);

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  DeviceIndex deviceCount() const override { return GPUS; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  // `manual_seed` asks for each GPU's.
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    if (index == 0) begin_minibatch();
    return generator();
  }
};

// The same memory, as a CPU's tensor.
Tensor host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  Storage storage({}, tensor.storage().nbytes(), DataPtr(tensor.storage().mutable_data(), Device(kCPU)));
  auto own = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  own.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return own;
}

Tensor new_empty(IntArrayRef sizes, std::optional<ScalarType> type, std::optional<Layout>,
                 std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(sizes, &memory, KEYS, type.value_or(kFloat), format);
}

Tensor new_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> type,
                   std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(sizes, strides, &memory, KEYS, type.value_or(kFloat));
}

Tensor& copy_into(Tensor& to, const Tensor& from, bool non_blocking) {
  check_health();
  bool crosses = to.is_cpu() != from.is_cpu() && fallbacks == 0 && to.numel() > 0;
  if (crosses) note((to.is_cpu() ? "down " : "up ") + std::to_string(to.nbytes()));
  if (crosses && !non_blocking) wait_for_device();
  host(to).copy_(host(from));
  if (crosses && non_blocking && to.is_cpu() && to.is_contiguous()) {
    std::lock_guard held(shared);
    under_way.emplace_back(to, to.clone());
    memset(to.data_ptr(), 0xff, to.nbytes());
  }
  if (crosses && non_blocking && from.is_cpu() && from.is_contiguous()) {
    std::lock_guard held(shared);
    being_read.emplace_back(from, from.clone());
  }
  return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat>) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  c10::DeviceGuard guard(tensor.device());
  if (bytes > tensor.storage().nbytes()) {
    tensor.storage().set_data_ptr_noswap(memory.allocate(bytes));
    tensor.storage().set_nbytes(bytes);
  }
  return tensor;
}

Tensor copy_resized(const Tensor& from, const Tensor& to) {
  host(resize(to, from.sizes(), {})).copy_(host(from));
  return to;
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // On a real GPU these wait, since the CPU needs their result or its size.
  static const std::set<std::string> waiting = {
      "aten::_local_scalar_dense", "aten::equal", "aten::nonzero", "aten::masked_select",
      "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive", "aten::repeat_interleave", "aten::bincount"};
  check_health();
  if (waiting.count(op.schema().name())) wait_for_device();
  std::optional<Device> seen;
  auto look = [&](const c10::IValue& value) {
    if (!value.isTensor()) return;
    auto& tensor = value.toTensor();
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0)) return;
    TORCH_CHECK(!seen || *seen == tensor.device(), "Expected all tensors to be on the same device, but ",
                op.schema().name(), " got ", *seen, " and ", tensor.device());
    seen = tensor.device();
  };
  auto& arguments = op.schema().arguments();
  for (size_t at = 0; at < arguments.size(); at++) {
    auto& value = (*stack)[stack->size() - arguments.size() + at];
    if (value.isTensorList()) {
      for (auto& each : value.toListRef()) look(each);
    } else {
      look(value);
    }
    // native_batch_norm changes these, but its schema does not say so.
    if (arguments[at].name().rfind("running_", 0) == 0 && value.isTensor() && value.toTensor().defined()) {
      value = host(value.toTensor());
    }
    if (arguments[at].name() == "generator" && value.isNone()) {
      static uint64_t last = ~0ull;
      if (generator().current_seed() != last) generator().set_current_seed(last = ~generator().current_seed());
      value = generator();
    }
  }
  struct Inside {
    Inside() { fallbacks++; }
    ~Inside() { fallbacks--; }
  } inside;
  at::native::cpu_fallback(op, stack, true);
}
}  // namespace

KERNELS(_, BACKEND) { m.fallback(torch::CppFunction::makeFromBoxedFunction<fallback>()); }

KERNELS(aten, BACKEND) {
  m.impl("empty.memory_format", ::new_empty);
  m.impl("empty_strided", new_strided);
  m.impl("copy_", copy_into);
  m.impl("resize_", ::resize);
  m.impl("_copy_from_and_resize", copy_resized);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  // As with CUDA, a CPU's parameter may be given the device's memory as its `data`.
  m.impl("_has_compatible_shallow_copy_type", [](const Tensor&, const Tensor&) { return true; });
  for (auto name : {"convolution", "convolution_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<fallback>());
  }
}

#ifdef FOR_PYTHON
static const bool is_registered = (RegisterPrivateUse1HooksInterface(new Hooks<PrivateUse1HooksInterface>), true);

extern "C" {
int stand_in_device() { return Guard::current; }

void stand_in_seed(uint64_t seed) {
  begin_minibatch();
  generator().set_current_seed(seed);
}
}
#else
namespace at {
struct CUDAHooks : Hooks<CUDAHooksInterface> {
  CUDAHooks(CUDAHooksArgs) {}
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return GPUS; }
  void deviceSynchronize(DeviceIndex) const override { wait_for_device(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {
int torch_get_cuda_stream_from_pool(bool, int, void** stream) { return *stream = &memory, 0; }
int aoti_torch_create_cuda_stream_guard(void*, int, void** guard) { return *guard = &memory, 0; }
int aoti_torch_delete_cuda_stream_guard(void*) { return 0; }
}
#endif
