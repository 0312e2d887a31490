// Something for the compiler to work on: several of the standard library's heavier templates.
#include <algorithm>
#include <map>
#include <regex>
#include <sstream>
#include <unordered_map>

std::string commonest_words(const std::string &text) {
  std::regex word("[a-z]+");
  std::unordered_map<std::string, int> counts;
  for (std::sregex_iterator at(text.begin(), text.end(), word), end; at != end; ++at) counts[at->str()]++;
  std::multimap<int, std::string, std::greater<>> ranked;
  for (auto &[name, count] : counts) ranked.emplace(count, name);
  std::ostringstream out;
  std::ranges::for_each(ranked, [&](auto &entry) { out << entry.second << '\n'; });
  return out.str();
}
