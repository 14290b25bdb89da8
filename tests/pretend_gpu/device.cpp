// Lets a CPU build of torch have tensors whose device is cuda:0. Their memory is the host's.
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>

namespace {

const c10::Device kCard(c10::kCUDA, 0);
std::atomic<int64_t> in_use{0};

struct Allocation {
  c10::Storage host;
  size_t bytes;  // as they were counted: the host's storage may since have been resized
};

void release(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  in_use -= allocation->bytes;
  delete allocation;
}

void take_layout(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

at::Tensor over(c10::Storage storage, c10::DispatchKey backend, const at::Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend), like.dtype());
  take_layout(tensor, like);
  return tensor;
}

const c10::Storage& host_storage(const at::Tensor& card) {
  return static_cast<Allocation*>(card.storage().data_ptr().get_context())->host;
}

// The card's storage keeps the host's alive. A view shares the storage of one of its `sources`.
c10::Storage card_storage(const at::Tensor& host, at::TensorList sources) {
  for (const auto& source : sources) {
    if (host_storage(source).is_alias_of(host.storage()) && source.storage().data() == host.storage().data()) {
      return source.storage();
    }
  }
  const auto& storage = host.storage();
  in_use += storage.nbytes();
  c10::DataPtr pointer(storage.mutable_data(), new Allocation{storage, storage.nbytes()}, release, kCard);
  return c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(pointer));
}

at::Tensor to_host(const at::Tensor& card) { return over(host_storage(card), c10::DispatchKey::CPU, card); }

at::Tensor to_card(const at::Tensor& host, at::TensorList sources) {
  return over(card_storage(host, sources), c10::DispatchKey::CUDA, host);
}

// After an operation has resized its output.
void follow(const at::Tensor& card, const at::Tensor& host, at::TensorList sources) {
  card.unsafeGetTensorImpl()->set_storage_keep_dtype(card_storage(host, sources));
  take_layout(card, host);
}

// One device with one stream, which is never behind the host.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device getDevice() const override { return kCard; }
  c10::Device exchangeDevice(c10::Device) const override { return kCard; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kCard); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Views touch no memory, so every device has the same code for them.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}

TORCH_LIBRARY(pretend, library) {
  library.def("to_host", to_host);
  library.def("to_card", to_card);
  library.def("follow", follow);
  library.def("bytes_in_use", []() -> int64_t { return in_use; });
}
