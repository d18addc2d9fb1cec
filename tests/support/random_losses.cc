// The losses of RandomCalls. Each statement draws at most once, outside braces.

#include <algorithm>
#include <cmath>
#include <utility>

#include "tests/support/random_calls.h"

namespace lossd::server {

InlineTensor RandomCalls::Labels(const Shape& rows, int64_t classes) {
  std::vector<int64_t> labels = ValuesBelow(std::max<int64_t>(classes, 1), ElementCount(rows));
  for (int64_t& label : labels) {
    if (classes == 0 || OneIn(6)) label = -100;
  }
  return Indices(rows, labels);
}

Shape RandomCalls::AnyShape(int64_t most) {
  Shape shape;
  for (int64_t axes = OneOf({0, 1, 1, 2, 2, 3}); axes > 0; --axes) {
    shape.push_back(Size(most));
    most /= std::max<int64_t>(shape.back(), 1);
  }
  return shape;
}

Call RandomCalls::Reduced(Call call, const std::vector<std::string>& differentiable,
                          const Shape& losses) {
  const std::string reduction = OneOf({"none", "mean", "sum"});
  call.options["reduction"] = reduction;
  AskForGradients(call, differentiable, reduction == "none" ? losses : Shape{});
  return call;
}

Call RandomCalls::CrossEntropy() {
  const int64_t classes = Size(kMostElements);
  const int64_t room = kMostElements / (classes + 1);
  Shape rows;
  if (!OneIn(8)) rows.push_back(Size(room));
  if (!rows.empty() && OneIn(3)) rows.push_back(Size(room / (rows[0] + 1)));
  Shape shape = rows;
  shape.insert(shape.begin() + (rows.empty() ? 0 : 1), classes);

  const double range = OneOf({1.0, 8.0, 100.0});
  Call call = {.op = "cross_entropy", .arguments = {{"input", AnyFloats(shape, -range, range)}}};
  std::vector<std::string> differentiable = {"input"};
  if (OneIn(3)) {
    call.arguments.push_back({"target", AnyFloats(shape, 0, 1)});
    differentiable.emplace_back("target");
  } else {
    call.arguments.push_back({"target", Labels(rows, classes)});
  }
  if (OneIn(2)) call.arguments.push_back({"weight", AnyFloats({classes}, 0, 2)});
  const std::string reduction = OneOf({"none", "mean", "sum"});
  call.options = {{"reduction", reduction}, {"label_smoothing", OneOf({0.0, 0.0, 0.1, 1.0})}};
  AskForGradients(call, differentiable, reduction == "none" ? rows : Shape{});
  return call;
}

Call RandomCalls::KlDiv() {
  Shape shape;
  if (!OneIn(10)) shape.push_back(Size(kMostElements));
  if (!shape.empty() && !OneIn(4))
    shape.insert(shape.begin(), Size(kMostElements / (shape[0] + 1)));
  const bool log_target = OneIn(2);
  const std::string reduction = OneOf({"none", "mean", "sum", "batchmean"});
  Call call = {
      .op = "kl_div",
      .arguments = {{"input", AnyFloats(shape, -20, 0)},
                    {"target", log_target ? AnyFloats(shape, -100, 0) : AnyFloats(shape, 0, 1)}},
      .options = {{"reduction", reduction}, {"log_target", log_target}}};
  AskForGradients(call, {"input", "target"}, reduction == "none" ? shape : Shape{});
  return call;
}

Call RandomCalls::NllLoss() {
  const int64_t classes = Size(kMostElements);
  const Shape rows = AnyShape(kMostElements / (classes + 1));
  Shape shape = rows;
  shape.insert(shape.begin() + (rows.empty() ? 0 : 1), classes);
  Call call = {
      .op = "nll_loss",
      .arguments = {{"input", AnyFloats(shape, -20, 0)}, {"target", Labels(rows, classes)}}};
  if (OneIn(2)) call.arguments.push_back({"weight", AnyFloats({classes}, 0, 2)});
  return Reduced(std::move(call), {"input"}, rows);
}

Call RandomCalls::BinaryCrossEntropy() {
  const Shape shape = AnyShape(kMostElements);
  const double range = OneOf({1.0, 8.0, 100.0});
  Call call = {.op = "binary_cross_entropy_with_logits",
               .arguments = {{"input", AnyFloats(shape, -range, range)}}};
  const bool with_special_values =
      std::exchange(with_special_values_, false);  // They would be refused.
  call.arguments.push_back({"target", AnyFloats(shape, 0, 1)});
  with_special_values_ = with_special_values;
  for (const char* name : {"weight", "pos_weight"}) {
    if (OneIn(2)) continue;
    Shape own(shape.begin() + Below(std::ssize(shape) + 1), shape.end());
    for (int64_t& size : own) size = OneIn(3) ? 1 : size;
    call.arguments.push_back({name, AnyFloats(own, 0, 3)});
  }
  return Reduced(std::move(call), {"input", "target"}, shape);
}

Call RandomCalls::ErrorLoss(const std::string& op) {
  const Shape shape = AnyShape(kMostElements);
  Call call = {.op = op, .arguments = {{"input", AnyFloats(shape)}, {"target", AnyFloats(shape)}}};
  if (OneIn(3)) call.arguments.push_back({"weight", AnyFloats(shape, 0, 2)});
  return Reduced(std::move(call), {"input", "target"}, shape);
}

Call RandomCalls::HuberLoss() {
  Call call = ErrorLoss("huber_loss");
  call.options["delta"] = OneOf({1.0, 0.1, 3.0});
  return call;
}

Call RandomCalls::TripletMarginLoss() {
  const int64_t width = Size(kMostElements);
  const Shape rows = AnyShape(kMostElements / (width + 64));
  Shape shape = rows;
  shape.push_back(width);
  Call call = {
      .op = "triplet_margin_loss",
      .arguments = {{"anchor", AnyFloats(shape)},
                    {"positive", AnyFloats(shape)},
                    {"negative", AnyFloats(shape)}},
      .options = {
          {"p", OneOf({1.0, 2.0, HUGE_VAL})}, {"swap", OneIn(2)}, {"margin", OneOf({1.0, 50.0})}}};
  return Reduced(std::move(call), {"anchor", "positive", "negative"}, rows);
}

Call RandomCalls::BatchHardTripletLoss() {
  const int64_t width = Size(kMostElements);
  int64_t count = Size(width > 129 ? 9 : 129);
  if (count == 1) count = 2;
  std::vector<int64_t> labels = ValuesBelow(OneOf({2, 5, 1000}), count);
  if (count > 0) labels.back() = labels[0] + 1;
  Call call = {
      .op = "batch_hard_triplet_loss",
      .arguments = {{"input", AnyFloats({count, width})}, {"target", Indices({count}, labels)}}};
  return Reduced(std::move(call), {"input"}, {count});
}

Call RandomCalls::Head(const std::string& op, Shape& rows, int64_t& classes) {
  constexpr int64_t kMostFmas = 2'000'000;
  classes = Size(kMostElements);
  const int64_t width = Size(std::min<int64_t>(kMostElements / (classes + 1), 1600));
  rows = AnyShape(std::min<int64_t>(kMostFmas / (classes + 32) / (width + 8), 2049) + 3);
  Shape shape = rows;
  shape.push_back(width);
  return {.op = op,
          .arguments = {{"input", AnyFloats(shape, -1, 1)},
                        {"linear_weight", AnyFloats({classes, width}, -1, 1)}}};
}

Call RandomCalls::LinearCrossEntropy() {
  Shape rows;
  int64_t classes = 0;
  Call call = Head("linear_cross_entropy", rows, classes);
  call.arguments.push_back({"target", Labels(rows, classes)});
  if (OneIn(2)) call.arguments.push_back({"linear_bias", AnyFloats({classes})});
  if (OneIn(2)) call.arguments.push_back({"weight", AnyFloats({classes}, 0, 2)});
  call.options["label_smoothing"] = OneOf({0.0, 0.0, 0.1});
  return Reduced(std::move(call), {"input", "linear_weight", "linear_bias"}, rows);
}

Call RandomCalls::LinearKlDiv() {
  Shape rows;
  int64_t classes = 0;
  Call call = Head("linear_kl_div", rows, classes);
  Shape shape = rows;
  shape.push_back(Size(9));
  call.arguments.push_back({"teacher_input", AnyFloats(shape)});
  call.arguments.push_back({"teacher_weight", AnyFloats({classes, shape.back()})});
  if (OneIn(2))
    call.arguments.push_back({"mask", Indices(rows, ValuesBelow(2, ElementCount(rows)))});
  call.options["temperature"] = OneOf({1.0, 3.0, 0.1});
  return Reduced(std::move(call), {"input", "linear_weight", "teacher_input", "teacher_weight"},
                 rows);
}

Call RandomCalls::LinearLogProbs() {
  Shape rows;
  int64_t classes = 0;
  Call call = Head("linear_log_probs", rows, classes);
  call.arguments.push_back({"target", Labels(rows, classes)});
  if (OneIn(2)) call.arguments.push_back({"linear_bias", AnyFloats({classes})});
  call.options["temperature"] = OneOf({1.0, 3.0, 0.1});
  rows.push_back(2);
  AskForGradients(call, {"input", "linear_weight", "linear_bias"}, rows);
  return call;
}

Call RandomCalls::LinearTopk() {
  Shape rows;
  int64_t classes = 0;
  Call call = Head("linear_topk", rows, classes);
  if (OneIn(2)) call.arguments.push_back({"linear_bias", AnyFloats({classes})});
  call.options["k"] = Size(std::min<int64_t>(classes, 129));
  return call;
}

void RandomCalls::AddHeadOptions(Call& call) {
  const auto maybe = [&](const std::string& name, double value) {
    if (OneIn(2)) call.options[name] = value;
  };
  call.options["precision"] = std::string(OneOf({"highest", "highest", "high", "medium"}));
  maybe("logit_scale", OneOf({0.0625, 30.0}));
  maybe("softcap", OneOf({0.5, 30.0}));
  if (call.op == "linear_kl_div") {
    maybe("teacher_logit_scale", 3);
    maybe("teacher_softcap", 2);
    call.options["beta"] = OneOf({0.0, 1.0, 0.5, 0.1});
    const int64_t classes = std::get<InlineTensor>(call.arguments[1].source).shape[0];
    for (const char* name : {"linear_bias", "teacher_bias"}) {
      if (OneIn(2)) continue;
      call.arguments.push_back({name, AnyFloats({classes})});
      if (!call.wrt.empty()) call.wrt.emplace_back(name);
    }
    return;
  }
  if (call.op == "linear_cross_entropy") maybe("z_loss", 0.01);
  if (OneIn(2)) return;
  call.options["normalize"] = true;
  if (call.op != "linear_cross_entropy") return;
  maybe("arc_margin", OneOf({0.5, 2.0}));
  maybe("cos_margin", 0.35);
}

}  // namespace lossd::server
