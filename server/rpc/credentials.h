#ifndef LOSSD_SERVER_RPC_CREDENTIALS_H_
#define LOSSD_SERVER_RPC_CREDENTIALS_H_

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace grpc {
class ServerCredentials;
}

namespace lossd::server {

// How connections are protected, and who may use them. A client needs all that is set.
struct Security {
  std::string token;
  // In PEM. The first two turn TLS on, and the third asks clients for a certificate that it signed.
  std::string certificate;
  std::string key;
  std::string client_authority;
  bool own_user_only = false;  // And root. The address must be a local one.
};

// They refuse a call before any of its messages is read, on every service but health.
std::shared_ptr<grpc::ServerCredentials> MakeCredentials(const Security& security,
                                                         std::function<void()> on_refusal);

// Whether the text is "Bearer TOKEN". Its time does not tell how much of the token was right.
bool Bears(std::string_view authorization, const std::string& token);

}  // namespace lossd::server

#endif  // LOSSD_SERVER_RPC_CREDENTIALS_H_
