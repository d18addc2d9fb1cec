#ifndef LOSSD_TESTS_KERNELS_SUITES_H_
#define LOSSD_TESTS_KERNELS_SUITES_H_

#include <string>

#include "tests/kernels/case.h"

namespace lossd::kernels {

// A family of cases, whose seeds count from 0.
struct Suite {
  std::vector<Bytes> Results(int seed, Backend& backend) const {
    Case one(seed, backend);
    run(one);
    return one.Finish();
  }

  std::string name;
  void (*run)(Case&);
  int cases;
  uint64_t digest;  // Of all its results. These pin numerics version 2.
};

std::vector<Suite> BasicSuites();
std::vector<Suite> LossSuites();
std::vector<Suite> HeadSuites();
std::vector<Suite> LogitSuites();
std::vector<Suite> ExactSuites();
std::vector<Suite> ShardSuites();
std::vector<Suite> TrainingSuites();

// An exact product of lines at the bound.
void RunHardProduct(Case& c, int64_t rows, int64_t columns, int64_t depth);

inline std::vector<Suite> AllSuites() {
  std::vector<Suite> suites = BasicSuites();
  for (const Suite& suite : LossSuites()) suites.push_back(suite);
  for (const Suite& suite : HeadSuites()) suites.push_back(suite);
  for (const Suite& suite : LogitSuites()) suites.push_back(suite);
  for (const Suite& suite : ExactSuites()) suites.push_back(suite);
  for (const Suite& suite : ShardSuites()) suites.push_back(suite);
  for (const Suite& suite : TrainingSuites()) suites.push_back(suite);
  return suites;
}

}  // namespace lossd::kernels

#endif  // LOSSD_TESTS_KERNELS_SUITES_H_
