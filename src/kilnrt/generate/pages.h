// Which sequences hold which pages of the cache, and which prefixes the pages have.
#pragma once  // internal

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace kilnrt::generation {

// One sequence's pages, in order.
struct Lease {
  std::vector<int64_t> pages;
  int64_t promised = 0;  // how many more it may take
  size_t known = 0;      // how many of its first pages make a prefix that others can find
  uint64_t prefix = 0;   // the number of that prefix
};

// A full page is found by its tokens and the prefix before them. One that no sequence holds keeps its
// contents until it is needed, and those that were let go longest ago are needed first.
class Pages {
 public:
  using Span = std::span<const int64_t>;

  // They are numbered from 1.
  Pages(int64_t count, int64_t size);

  // Those that are neither held nor promised.
  int64_t available() const;
  // How many pages of a prefix of these tokens other sequences hold. Sharing those costs nothing.
  int64_t held_prefix(Span tokens) const;

  // The caller has seen that they are available, or will be once it has shared.
  void promise(Lease& lease, int64_t count);
  // Takes the pages that already have the next of these tokens. Gives how many.
  int64_t share(Lease& lease, Span tokens);
  void grow(Lease& lease, int64_t count);
  // Lets others find the lease's full pages, which have these tokens.
  void publish(Lease& lease, Span tokens);
  void release(Lease& lease);

 private:
  using Key = std::pair<uint64_t, std::vector<int64_t>>;
  using Index = std::map<Key, int64_t>;

  struct Page {
    int64_t holders = 0;
    std::optional<Index::iterator> entry;
    uint64_t prefix = 0;  // never used twice, so no key leads on from contents that are gone
    std::list<int64_t>::iterator place;
  };

  Key key_of(uint64_t prefix, Span tokens, size_t page) const;
  // 0 if there is none, or the tokens do not fill it.
  int64_t find(uint64_t prefix, Span tokens, size_t page) const;
  void hold(Lease& lease, int64_t page);

  size_t size_;
  std::vector<Page> pages_;
  std::list<int64_t> unheld_;  // in the order that they will be taken
  Index index_;
  int64_t promised_ = 0;
  uint64_t prefixes_ = 0;
};

}  // namespace kilnrt::generation
