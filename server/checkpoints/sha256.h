#ifndef LOSSD_SERVER_CHECKPOINTS_SHA256_H_
#define LOSSD_SERVER_CHECKPOINTS_SHA256_H_

#include <openssl/evp.h>

#include <array>
#include <memory>
#include <string>

#include "absl/strings/escaping.h"
#include "common/files.h"

namespace lossd::server {

class Sha256 {
 public:
  Sha256() { EVP_DigestInit_ex(context_.get(), EVP_sha256(), nullptr); }

  Sha256& Add(ByteSpan bytes) {
    EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
    return *this;
  }

  // As sha256sum prints it. Nothing may be added afterwards.
  std::string Finish() {
    std::array<unsigned char, 32> digest = {};
    EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr);
    return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

// Of `prefix`, and then of bytes of a mapped file.
inline std::string Sha256OfMapped(ByteSpan bytes, const std::string& prefix = "") {
  Sha256 checksum;
  checksum.Add(std::as_bytes(std::span(prefix)));
  std::ignore = ReadMapped(bytes, [&](ByteSpan piece) -> Status {
    checksum.Add(piece);
    return Ok{};
  });
  return checksum.Finish();
}

}  // namespace lossd::server

#endif  // LOSSD_SERVER_CHECKPOINTS_SHA256_H_
