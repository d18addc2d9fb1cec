#include "server/rpc/region_port.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <openssl/rand.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/side_socket.h"
#include "common/text.h"
#include "server/rpc/credentials.h"

namespace lossd::server {
namespace {

constexpr int kSealFutureWrite = 0x10;  // Linux 5.1 has it, but the headers of glibc 2.28 do not.

// Nothing unless the file's pages are all there, and stay there whatever the client does. A page
// past the end of a shrunk file, or one that hugetlbfs cannot supply, would kill the server; and
// one that fills a hole would count as its memory.
std::optional<SharedRegion> MapSafely(const Descriptor& file, int64_t most_bytes) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs system = {};
  struct stat status = {};
  const bool keeps_size = seals >= 0 && (seals & F_SEAL_SHRINK) != 0 &&
                          fstatfs(file.get(), &system) == 0 && system.f_type == TMPFS_MAGIC &&
                          fstat(file.get(), &status) == 0;
  if (!keeps_size || status.st_size > most_bytes) return std::nullopt;
  const std::optional<Mapping> region = MapShared(file, status.st_size);
  // This seal forbids new holes, and leaves the mappings that exist writable.
  const bool stays_whole = fcntl(file.get(), F_ADD_SEALS, kSealFutureWrite) == 0 &&
                           lseek(file.get(), 0, SEEK_HOLE) >= status.st_size;
  if (!region || !stays_whole) return std::nullopt;
  return SharedRegion{region->bytes, region->owner};
}

// Each end must show the client's pattern, and gets the key in its place, for the client to find.
bool ProveBothWays(const SharedRegion& region, std::string_view pattern, const std::string& key) {
  const auto buffer =
      std::make_shared<Buffer>(Buffer{.device = region.gpu, .memory = region.owner});
  for (const int64_t end : {int64_t{0}, std::ssize(region.bytes) - std::ssize(key)}) {
    const auto shows = [&](std::string_view text) {
      const Result<SharedBytes> found = region.gpu->Download(buffer, end, std::ssize(key));
      return found.ok() && std::ranges::equal(found->bytes, std::as_bytes(std::span(text)));
    };
    // The second look also waits for the upload.
    if (!shows(pattern) || !region.gpu->Upload(std::as_bytes(std::span(key)), *buffer, end).ok() ||
        !shows(key))
      return false;
  }
  return true;
}

// `offer` is "UUID BYTES PATTERN".
std::optional<SharedRegion> ImportFromGpu(const Pools& pools, const Descriptor& file,
                                          std::string_view offer, const std::string& key,
                                          int64_t most_bytes) {
  const std::vector<std::string_view> words = absl::StrSplit(offer, ' ', absl::SkipEmpty());
  int64_t bytes = 0;
  if (words.size() != 3 || !absl::SimpleAtoi(words[1], &bytes) || bytes < 2 * std::ssize(key) ||
      bytes > most_bytes)
    return std::nullopt;
  const std::vector<Device*>& devices = pools.all().devices;
  const auto gpu = std::ranges::find(devices, words[0], &Device::Uuid);
  const std::shared_ptr<void> memory = gpu == devices.end() ? nullptr : (*gpu)->Import(file, bytes);
  if (memory == nullptr) return std::nullopt;
  SharedRegion region = {
      {static_cast<std::byte*>(memory.get()), static_cast<size_t>(bytes)}, memory, *gpu};
  if (!ProveBothWays(region, words[2], key)) return std::nullopt;
  return region;
}

// Empty if there is no randomness.
std::string NewKey() {
  unsigned char random[kRegionKeyBytes / 2];
  if (RAND_bytes(random, sizeof(random)) != 1) return "";
  return absl::BytesToHexString({reinterpret_cast<const char*>(random), sizeof(random)});
}

}  // namespace

Result<std::unique_ptr<RegionPort>> RegionPort::Start(const std::string& address, std::string token,
                                                      int max_regions, const Pools& pools,
                                                      Regions& regions) {
  const std::optional<sockaddr_un> name = SideSocketOf(address);
  Descriptor listener(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // One that a killed server has left.
  if (struct stat old = {}; name && lstat(name->sun_path, &old) == 0 && S_ISSOCK(old.st_mode))
    unlink(name->sun_path);
  if (!name ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&*name), sizeof(*name)) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return Violation{
        .reason = reason::kInvalidOption,
        .arguments = {"--shared_memory"},
        .message = "--shared_memory cannot make its socket beside " + Quote(address) + ".",
        .fix =
            "pass --listen=unix:PATH, with a PATH of at most 103 bytes, where PATH.shm is free."};
  }
  return std::unique_ptr<RegionPort>(new RegionPort(std::move(listener), name->sun_path,
                                                    std::move(token), max_regions, pools, regions));
}

RegionPort::RegionPort(Descriptor listener, std::string path, std::string token, int max_regions,
                       const Pools& pools, Regions& regions)
    : listener_(std::move(listener)),
      stop_(eventfd(0, EFD_CLOEXEC)),
      path_(std::move(path)),
      token_(std::move(token)),
      max_regions_(max_regions),
      pools_(pools),
      regions_(regions),
      thread_([this] { Serve(); }) {}

RegionPort::~RegionPort() {
  unlink(path_.c_str());
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void RegionPort::Serve() {
  while (true) {
    std::vector<pollfd> watched = {{stop_.get(), POLLIN}, {listener_.get(), POLLIN}};
    for (const Client& client : clients_) watched.push_back({client.socket.get(), POLLIN});
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    if (watched[0].revents != 0) return;
    auto next = clients_.begin();
    for (const pollfd& event : std::span(watched).subspan(2)) {
      const auto client = next++;
      // After its region, all that can come from a client is its end.
      if (event.revents != 0 && !(client->key.empty() && Register(*client))) Drop(client);
    }
    if (watched[1].revents != 0) Accept();
  }
}

void RegionPort::Accept() {
  Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  // With no descriptor to spare, the connection stays there to be polled.
  if (!socket.is_open()) return std::this_thread::sleep_for(std::chrono::milliseconds(10));
  if (std::ssize(clients_) == max_regions_) {
    const auto silent = std::ranges::find(clients_, "", &Client::key);
    if (silent == clients_.end()) return;
    Drop(silent);
  }
  clients_.push_back({std::move(socket)});
}

bool RegionPort::Register(Client& client) {
  const auto [text, file] = ReceiveWithFile(client.socket, token_.size() + 4096);
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(text, absl::MaxSplits("\ncuda ", 1));
  const auto& [authorization, offer] = parts;
  if (!file.is_open() || (!token_.empty() && !Bears(authorization, token_))) return false;
  client.key = NewKey();
  if (client.key.empty()) return false;
  // One file, sent many times, could else use up the address space.
  const int64_t room = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) - mapped_bytes_;
  const std::optional<SharedRegion> region =
      offer.empty() ? MapSafely(file, room) : ImportFromGpu(pools_, file, offer, client.key, room);
  if (!region) return false;
  client.bytes = std::ssize(region->bytes);
  mapped_bytes_ += client.bytes;
  regions_.Add(client.key, *region);
  return send(client.socket.get(), client.key.data(), client.key.size(), MSG_NOSIGNAL) > 0;
}

void RegionPort::Drop(std::list<Client>::iterator client) {
  regions_.Remove(client->key);
  mapped_bytes_ -= client->bytes;
  clients_.erase(client);
}

}  // namespace lossd::server
