#include "client/cpp/regions.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"

namespace lossd::client {
namespace {

constexpr int kMostBorrowed = 64;
constexpr size_t kMostIdle = 8;
constexpr int64_t kLeastGpuBytes = 2 << 20;  // CUDA maps no less.
constexpr auto kPauseAfterAGpusFailure = std::chrono::seconds(30);

// Where the server shares no memory, another user could take the name, and so the token.
bool IsTheServers(const Descriptor& connection, const sockaddr_un& side_socket) {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  struct stat main_socket = {};
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         stat(std::filesystem::path(side_socket.sun_path).replace_extension().c_str(),
              &main_socket) == 0 &&
         main_socket.st_uid == peer.uid;
}

bool HasEnded(const Region& region) {
  pollfd socket = {region.socket.get(), POLLIN};
  return poll(&socket, 1, 0) != 0;
}

bool Offer(const std::string& text, const Descriptor& file, Region& region) {
  if (!SendWithFile(region.socket, text, file)) return false;
  char key[256];
  const ssize_t length = recv(region.socket.get(), key, sizeof(key), 0);
  if (length > 0) region.key.assign(key, length);
  return length > 0;
}

bool ShareHostMemory(const std::string& authorization, int64_t bytes, Region& region) {
  const Descriptor file(memfd_create("lossd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (posix_fallocate(file.get(), 0, bytes) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0)
    return false;
  const std::optional<Mapping> memory = MapShared(file, bytes, MAP_POPULATE);
  if (memory) region.memory = *memory;
  return memory && Offer(authorization, file, region);
}

// The server must find a pattern at each end, and leave the key there.
bool ShareGpuMemory(const std::string& authorization, int64_t bytes, Region& region) {
  const CudaContext& gpu = *region.gpu;
  Descriptor file;
  std::optional<Mapping> memory = gpu.Export(bytes, file);
  if (!memory) return false;
  region.memory = {memory->bytes, {nullptr, [&gpu, owner = std::move(memory->owner)](void*) {
                                     gpu.WaitForEveryStream();  // Before the owner unmaps it.
                                   }}};
  std::string text(kRegionKeyBytes, ' ');
  std::random_device random;
  for (char& letter : text) letter = static_cast<char>('a' + random() % 26);
  const std::span<std::byte> staged = std::as_writable_bytes(std::span(text));
  const auto ends = {memory->bytes.data(), memory->bytes.last(kRegionKeyBytes).data()};
  const auto gets_pattern = [&](std::byte* end) { return gpu.Upload(end, staged, nullptr); };
  const auto has_key = [&](std::byte* end) {
    return gpu.Download(staged, end, nullptr) && text == region.key;
  };
  return std::ranges::all_of(ends, gets_pattern) &&
         Offer(absl::StrCat(authorization, "\ncuda ", gpu.uuid(), " ", memory->bytes.size(), " ",
                            text),
               file, region) &&
         std::ranges::all_of(ends, has_key);
}

}  // namespace

bool Regions::AreOffered(const CudaContext* gpu) {
  if (!side_socket_ || access(side_socket_->sun_path, F_OK) != 0) return false;
  const std::lock_guard lock(mutex_);
  return std::chrono::steady_clock::now() >= retry_at_[gpu];
}

std::shared_ptr<Region> Regions::Borrow(int64_t bytes, const CudaContext* gpu) {
  if (bytes == 0 || borrowed_ >= kMostBorrowed || !AreOffered(gpu)) return nullptr;
  if (gpu != nullptr) bytes = std::max(bytes, kLeastGpuBytes);
  std::optional<Region> region = TakeIdle(bytes, gpu);
  if (!region) region = Open(bytes + bytes / 8, gpu);  // The next batch may be a little larger.
  if (!region && gpu != nullptr) GiveUpOn(gpu);
  if (!region) return nullptr;
  if (gpu != nullptr && std::exchange(region->has_held_results, false) &&
      !gpu->WaitForEveryStream())
    return nullptr;
  ++borrowed_;
  region->is_reusable = false;
  return {new Region(*std::move(region)), [owner = weak_from_this()](Region* borrowed) {
            const std::unique_ptr<Region> owned(borrowed);
            if (const auto regions = owner.lock()) regions->Return(std::move(*owned));
          }};
}

std::optional<Region> Regions::TakeIdle(int64_t bytes, const CudaContext* gpu) {
  const std::lock_guard lock(mutex_);
  idle_.remove_if(HasEnded);
  const auto found = std::ranges::find_if(idle_, [&](const Region& region) {
    return region.gpu == gpu && std::ssize(region.memory.bytes) >= bytes &&
           std::ssize(region.memory.bytes) <= 2 * bytes;
  });
  if (found == idle_.end()) return std::nullopt;
  Region region = std::move(*found);
  idle_.erase(found);
  return region;
}

std::optional<Region> Regions::Open(int64_t bytes, const CudaContext* gpu) const {
  Descriptor connection(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  // For a GPU's memory, the server's driver may first wait for a long kernel.
  const timeval patience = {.tv_sec = gpu != nullptr ? 10 : 1};
  for (const int option : {SO_SNDTIMEO, SO_RCVTIMEO})
    setsockopt(connection.get(), SOL_SOCKET, option, &patience, sizeof(patience));
  if (connect(connection.get(), reinterpret_cast<const sockaddr*>(&*side_socket_),
              sizeof(*side_socket_)) != 0)
    return std::nullopt;

  if (!IsTheServers(connection, *side_socket_)) return std::nullopt;

  Region region = {.socket = std::move(connection), .gpu = gpu};
  const auto share = gpu == nullptr ? ShareHostMemory : ShareGpuMemory;
  if (!share(authorization_, bytes, region)) return std::nullopt;
  return region;
}

void Regions::GiveUpOn(const CudaContext* gpu) {
  const std::lock_guard lock(mutex_);
  retry_at_[gpu] = std::chrono::steady_clock::now() + kPauseAfterAGpusFailure;
  // They may hold the memory that it lacks.
  idle_.remove_if([&](const Region& region) { return region.gpu == gpu; });
}

void Regions::Return(Region region) {
  --borrowed_;
  if (!region.is_reusable) return;
  const std::lock_guard lock(mutex_);
  idle_.push_front(std::move(region));
  if (idle_.size() > kMostIdle) idle_.pop_back();
}

}  // namespace lossd::client
