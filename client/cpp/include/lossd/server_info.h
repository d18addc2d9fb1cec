// What Client::Describe returns. proto/lossd/v1/describe.proto documents the fields.

#ifndef LOSSD_SERVER_INFO_H_
#define LOSSD_SERVER_INFO_H_

#include <cstdint>
#include <string>
#include <vector>

#include "lossd/types.h"

namespace lossd {

struct DeviceInfo {
  std::string name;
  std::string description;
  bool healthy = false;
  int64_t memory_limit_bytes = 0;
  int64_t memory_used_bytes = 0;
  int64_t memory_resident_bytes = 0;
  int64_t active_calls = 0;
};

struct PoolInfo {
  std::string name;
  std::vector<std::string> devices;
};

struct ArgumentInfo {
  std::string name;
  std::string kind;
  std::string dimensions;
  bool optional = false;
  bool differentiable = false;
};

struct OptionInfo {
  std::string name;
  std::string accepts;
  Value default_value;
  std::string summary;
};

struct OpInfo {
  std::string name;
  std::string summary;
  std::vector<std::vector<ArgumentInfo>> forms;
  std::vector<OptionInfo> options;
  std::string returns;
};

struct ServerInfo {
  std::string version;
  int numerics_version = 0;
  std::vector<DeviceInfo> devices;
  std::vector<PoolInfo> pools;
  std::vector<OpInfo> ops;
  std::vector<std::string> missing_devices;
};

}  // namespace lossd

#endif  // LOSSD_SERVER_INFO_H_
