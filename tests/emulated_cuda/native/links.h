// Unix sockets between the ranks of one communicator, which stand in for NVLink.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "memory.h"

namespace emulated {

// Contiguous bytes on their way to or from a peer. Both ends must give the same label and size.
struct Message {
  int peer;
  Tensor data;
  std::string label;
  bool needs_receiver = false;  // A `send` ends only when its `recv` has run.
};

// The peer has aborted or died, or this rank has aborted.
struct LinkClosed {};

// What would hang a real job, or corrupt its data.
struct LinkFault {
  std::string text;
};

class Links {
 public:
  // Returns once every rank has called it. Each rank has a socket to each rank and one from it, itself included.
  Links(c10d::Store& store, int rank, int size, std::chrono::milliseconds timeout)
      : rank_(rank), size_(size), timeout_(timeout), from_(size, -1) {
    int listener = open_socket();
    sockaddr_un address{AF_UNIX};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    // With no path, Linux picks an unused name that is not a file.
    TORCH_CHECK(!bind(listener, generic, sizeof(sa_family_t)) && !listen(listener, size) &&
                !getsockname(listener, generic, &length));
    store.set(c10::str("address/", rank), std::string(reinterpret_cast<char*>(&address), length));
    for (int peer = 0; peer < size; peer++) {
      auto theirs = store.get(c10::str("address/", peer));
      to_.push_back(open_socket());
      int failure = connect(to_.back(), reinterpret_cast<sockaddr*>(theirs.data()), theirs.size());
      TORCH_CHECK_WITH(DistBackendError, !failure, "NCCL error: rank ", peer, " is gone");
      ::send(to_.back(), &rank, sizeof rank, MSG_NOSIGNAL);
    }
    for (int accepted = 0, peer; accepted < size; accepted++) {
      int link;
      while ((link = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) < 0 && errno == EINTR) {}
      TORCH_CHECK_WITH(DistBackendError, link >= 0 && ::recv(link, &peer, sizeof peer, MSG_WAITALL) == sizeof peer,
                       "NCCL error: a rank did not connect");
      from_[peer] = with_timeout(link);
    }
    close(listener);
  }

  ~Links() {
    for (auto* links : {&to_, &from_})
      for (int link : *links) close(link);
  }

  // Ends every wait on these sockets, here and on the peers.
  void cut() {
    for (auto* links : {&to_, &from_})
      for (int link : *links) shutdown(link, SHUT_RDWR);
  }

  // Sends and receives at once. Step k pairs each rank with the one k further on, so no rank waits in a circle.
  void exchange(std::vector<Message> sends, std::vector<Message> receives) {
    auto distance = [&](int from, int to) { return (to - from + size_) % size_; };
    std::ranges::stable_sort(sends, {}, [&](const Message& message) { return distance(rank_, message.peer); });
    std::ranges::stable_sort(receives, {}, [&](const Message& message) { return distance(message.peer, rank_); });
    auto sending = std::async(std::launch::async, [&] {
      for (auto& message : sends) send(message);
    });
    try {
      for (auto& message : receives) receive(message);
    } catch (...) {
      cut();
      throw;
    }
    sending.get();
  }

 private:
  using Header = std::array<char, 96>;

  const int rank_, size_;
  const std::chrono::milliseconds timeout_;
  std::vector<int> to_, from_;

  int open_socket() const {
    int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    TORCH_CHECK(link >= 0, "cannot open a socket: ", std::strerror(errno));
    return with_timeout(link);
  }

  int with_timeout(int link) const {
    timeval limit{timeout_.count() / 1000, timeout_.count() % 1000 * 1000};
    for (int option : {SO_RCVTIMEO, SO_SNDTIMEO}) setsockopt(link, SOL_SOCKET, option, &limit, sizeof limit);
    return link;
  }

  static Header header_of(const Message& message) {
    Header header{};
    c10::str(message.label, " of ", message.data.nbytes(), " bytes").copy(header.data(), header.size() - 1);
    return header;
  }

  void send(const Message& message) {
    Header header = header_of(message);
    int link = to_[message.peer];
    move_bytes(Use::Write, link, header.data(), header.size(), message);
    move_bytes(Use::Write, link, message.data.data_ptr(), message.data.nbytes(), message);
    if (message.needs_receiver) move_bytes(Use::Read, link, header.data(), 1, message);
  }

  void receive(const Message& message) {
    Header header, expected = header_of(message);
    int link = from_[message.peer];
    move_bytes(Use::Read, link, header.data(), header.size(), message);
    if (header != expected)
      throw LinkFault{c10::str("NCCL mismatch: rank ", rank_, " is in ", expected.data(), ", and rank ", message.peer,
                               " in ", header.data())};
    move_bytes(Use::Read, link, message.data.data_ptr(), message.data.nbytes(), message);
    if (message.needs_receiver) move_bytes(Use::Write, link, header.data(), 1, message);
  }

  void move_bytes(Use use, int link, void* start, size_t size, const Message& message) {
    for (auto* next = static_cast<char*>(start); size;) {
      ssize_t moved = use == Use::Write ? ::send(link, next, size, MSG_NOSIGNAL) : ::recv(link, next, size, 0);
      if (moved < 0 && errno == EINTR) continue;
      if (moved < 0 && errno == EAGAIN)
        throw LinkFault{c10::str("NCCL hang: rank ", rank_, " waits for rank ", message.peer, " in ", message.label)};
      if (moved <= 0) throw LinkClosed{};
      next += moved;
      size -= moved;
    }
  }
};

}  // namespace emulated
