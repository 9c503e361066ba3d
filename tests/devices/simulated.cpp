// A device for torch's spare slot. Its memory is counted and can run out, its tensors are not CPU
// tensors, and the engine gives it a thread. The CPU does its arithmetic.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <utility>

extern "C" {
std::atomic<int64_t> used{0}, peak{0}, failures{0}, capacity{int64_t{1} << 40};
bool like_mps = false;
std::vector<float*> queued;  // A side stream, whose work is done only when someone waits for it.
void synchronize() {
  for (float* number : std::exchange(queued, {})) ++*number;
}
}

namespace {
using at::Tensor;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr int64_t kHeader = 64;

struct Memory final : c10::Allocator {
  static void release(void* block) {
    used -= *static_cast<int64_t*>(block);
    std::free(block);
  }
  c10::DataPtr allocate(size_t bytes) override {
    const int64_t size = bytes;
    TORCH_CHECK_WITH(OutOfMemoryError, !size || used + size <= capacity, "Device out of memory.");
    auto* block = static_cast<char*>(std::aligned_alloc(kHeader, (size / kHeader + 2) * kHeader));
    *reinterpret_cast<int64_t*>(block) = size;
    peak = std::max<int64_t>(peak, used += size);
    return {size ? block + kHeader : nullptr, block, &release, c10::Device(kType, 0)};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    std::memcpy(to, from, size);
  }
} memory;

void resize_storage(const c10::Storage& storage, size_t size) {
  auto block = memory.allocate(size);
  if (auto kept = std::min(size, storage.nbytes())) std::memcpy(block.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(size);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

c10::ScalarType checked(std::optional<c10::ScalarType> given) {
  const auto type = c10::dtype_or_default(given);
  TORCH_CHECK_TYPE(!like_mps || type != c10::kDouble, "This device has no float64.");
  return type;
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> type, std::optional<c10::Layout>,
             std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(size, &memory, kKeys, checked(type), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> type,
                     std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &memory, kKeys, checked(type));
}

// A CPU tensor on the same bytes.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto& bytes = tensor.storage();
  Tensor alias = at::detail::empty_cpu({0}, tensor.scalar_type());
  auto* impl = alias.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype({{}, bytes.nbytes(), {bytes.mutable_data(), c10::kCPU}});
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void make_room(const Tensor& tensor) {
  const auto size = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (size > tensor.storage().nbytes()) resize_storage(tensor.storage(), size);
}

const Tensor& resize(const Tensor& self, c10::IntArrayRef size, std::optional<c10::MemoryFormat>) {
  if (self.sizes() != size) self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  make_room(self);
  return self;
}

Tensor& set(Tensor& self, c10::Storage bytes, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  TORCH_CHECK(bytes.device_type() == kType, "The storage is on another device.");
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(bytes));
  stride.data() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  impl->set_storage_offset(offset);
  make_room(self);
  return self;
}

Tensor copy(const Tensor& from, const Tensor& to, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy(from, to.is_cpu() ? to.resize_(from.sizes()) : resize(to, from.sizes(), {}), false);
}

void compute_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(!like_mps || name != "aten::take", "This device has no ", name);
  const auto& parameters = op.schema().arguments();
  auto value = stack->end() - parameters.size();
  for (const auto& parameter : parameters) {  // batch norm writes to these without declaring it
    if (parameter.name().rfind("running_", 0) == 0 && value->isTensor() && value->toTensor().defined())
      *value = on_host(value->toTensor());
    ++value;
  }
  try {
    at::native::cpu_fallback(op, stack);
  } catch (const c10::Error&) {
    ++failures;  // On a GPU, this would have been an assertion in the kernel.
    throw;
  }
}

const bool registered = (c10::SetAllocator(kType, &memory), at::RegisterPrivateUse1HooksInterface(new Hooks), true);
}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::FakeGuardImpl<kType>);

TORCH_LIBRARY(sim, m) {
  m.def("increment_on_side_stream(Tensor(a!) tensor) -> ()",
        [](const Tensor& tensor) { queued.push_back(tensor.data_ptr<float>()); });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage_storage_offset", set);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("_copy_from", copy);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  for (auto name : {"convolution", "convolution_backward"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&compute_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&compute_on_cpu>());
}
