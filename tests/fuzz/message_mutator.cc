#include "tests/fuzz/message_mutator.h"

#include <google/protobuf/reflection.h>

#include <limits>

namespace lossd::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// Of its two overloads.
constexpr void (Reflection::*kSetString)(Message*, const FieldDescriptor*,
                                         std::string) const = &Reflection::SetString;

void ListMessages(Message& message, std::vector<Message*>& all) {
  all.push_back(&message);
  const Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->cpp_type() != FieldDescriptor::CPPTYPE_MESSAGE) continue;
    if (!field->is_repeated()) {
      ListMessages(*reflection.MutableMessage(&message, field), all);
      continue;
    }
    for (int i = 0; i < reflection.FieldSize(message, field); ++i)
      ListMessages(*reflection.MutableRepeatedMessage(&message, field, i), all);
  }
}

template <class T, class Setter>
void Set(Message& message, const FieldDescriptor* field, Setter set, const T& value,
         Random& random) {
  if (!field->is_repeated()) return (message.GetReflection()->*set)(&message, field, value);
  const auto values = message.GetReflection()->GetMutableRepeatedFieldRef<T>(&message, field);
  if (values.empty() || random() % 3 == 0) return values.Add(value);
  values.Set(static_cast<int>(random() % values.size()), value);
}

void AddMessage(Message& message, const FieldDescriptor* field, Random& random) {
  const Reflection& reflection = *message.GetReflection();
  if (!field->is_repeated()) return reflection.MutableMessage(&message, field)->Clear();
  const int size = reflection.FieldSize(message, field);
  Message& added = *reflection.AddMessage(&message, field);
  if (size > 0)
    added.CopyFrom(
        reflection.GetRepeatedMessage(message, field, static_cast<int>(random() % size)));
}

}  // namespace

void MutateMessage(Message& message, const std::vector<std::string>& words, Random& random) {
  std::vector<Message*> all;
  ListMessages(message, all);
  Message& part = *Pick(all, random);
  const auto& descriptor = *part.GetDescriptor();
  const FieldDescriptor* const field =
      descriptor.field(static_cast<int>(random() % descriptor.field_count()));
  if (random() % 8 == 0) return part.GetReflection()->ClearField(&part, field);

  using Limits = std::numeric_limits<double>;
  constexpr double kNumbers[] = {
      0, -0.0, 0.5, 1, 2, -1, 1e-45, 1e300, Limits::infinity(), Limits::quiet_NaN()};
  const double number = Pick(kNumbers, random);
  const int64_t integer = AwkwardInteger(random);
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return AddMessage(part, field, random);
    case FieldDescriptor::CPPTYPE_STRING:
      return Set(part, field, kSetString, Pick(words, random), random);
    case FieldDescriptor::CPPTYPE_ENUM:
      return Set(part, field, &Reflection::SetEnumValue, static_cast<int>(random() % 16), random);
    case FieldDescriptor::CPPTYPE_BOOL:
      return Set(part, field, &Reflection::SetBool, random() % 2 == 0, random);
    case FieldDescriptor::CPPTYPE_INT32:
      return Set(part, field, &Reflection::SetInt32, static_cast<int32_t>(integer), random);
    case FieldDescriptor::CPPTYPE_UINT32:
      return Set(part, field, &Reflection::SetUInt32, static_cast<uint32_t>(integer), random);
    case FieldDescriptor::CPPTYPE_INT64:
      return Set(part, field, &Reflection::SetInt64, integer, random);
    case FieldDescriptor::CPPTYPE_UINT64:
      return Set(part, field, &Reflection::SetUInt64, static_cast<uint64_t>(integer), random);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return Set(part, field, &Reflection::SetFloat, static_cast<float>(integer), random);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return Set(part, field, &Reflection::SetDouble, number, random);
  }
}

}  // namespace lossd::fuzz
