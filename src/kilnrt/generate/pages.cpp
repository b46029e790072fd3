#include "kilnrt/generate/pages.h"

#include <ranges>

namespace kilnrt::generation {

Pages::Pages(int64_t count, int64_t size) : size_(size), pages_(count + 1) {
  for (int64_t page = 1; page <= count; ++page) pages_[page].place = unheld_.insert(unheld_.end(), page);
}

int64_t Pages::available() const { return std::ssize(unheld_) - promised_; }

Pages::Key Pages::key_of(uint64_t prefix, Span tokens, size_t page) const {
  const Span own = tokens.subspan(page * size_, size_);
  return {prefix, {own.begin(), own.end()}};
}

int64_t Pages::find(uint64_t prefix, Span tokens, size_t page) const {
  if (tokens.size() / size_ <= page) return 0;
  const auto found = index_.find(key_of(prefix, tokens, page));
  return found == index_.end() ? 0 : found->second;
}

int64_t Pages::held_prefix(Span tokens) const {
  int64_t held = 0;
  uint64_t prefix = 0;
  for (size_t i = 0; const int64_t page = find(prefix, tokens, i); ++i) {
    held += pages_[page].holders > 0 ? 1 : 0;
    prefix = pages_[page].prefix;
  }
  return held;
}

void Pages::promise(Lease& lease, int64_t count) {
  lease.promised += count;
  promised_ += count;
}

void Pages::hold(Lease& lease, int64_t page) {
  lease.pages.push_back(page);
  if (pages_[page].holders++ == 0) unheld_.erase(pages_[page].place);
  promise(lease, -1);
}

int64_t Pages::share(Lease& lease, Span tokens) {
  int64_t count = 0;
  for (; lease.known == lease.pages.size(); ++lease.known, ++count) {
    const int64_t page = find(lease.prefix, tokens, lease.known);
    if (page == 0) break;
    hold(lease, page);
    lease.prefix = pages_[page].prefix;
  }
  return count;
}

void Pages::grow(Lease& lease, int64_t count) {
  while (std::ssize(lease.pages) < count) {
    auto& entry = pages_[unheld_.front()].entry;
    if (entry) index_.erase(*entry);
    entry.reset();
    hold(lease, unheld_.front());
  }
}

void Pages::publish(Lease& lease, Span tokens) {
  for (; lease.known < tokens.size() / size_; ++lease.known) {
    const auto [entry, is_new] =
        index_.try_emplace(key_of(lease.prefix, tokens, lease.known), lease.pages[lease.known]);
    Page& page = pages_[entry->second];
    if (is_new) {
      page.entry = entry;
      page.prefix = ++prefixes_;
    }
    lease.prefix = page.prefix;
  }
}

void Pages::release(Lease& lease) {
  // The end of a prefix goes first: it is of no use without the start.
  for (const int64_t number : std::views::reverse(lease.pages)) {
    Page& page = pages_[number];
    if (--page.holders == 0)
      page.place = unheld_.insert(page.entry ? unheld_.end() : unheld_.begin(), number);
  }
  promised_ -= lease.promised;
  lease = {};
}

}  // namespace kilnrt::generation
