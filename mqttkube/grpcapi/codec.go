package grpcapi

import (
	"fmt"

	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/mqttkube/bridge/internal/kubewire"
)

// maxFields bounds the messages in a batch. An empty message is two bytes on the
// wire and hundreds in memory, and is decoded before its sender is authenticated.
const maxFields = 100_000

// codec is kubewire.Codec with checks for untrusted input.
type codec struct{ kubewire.Codec }

func (c codec) Unmarshal(data mem.BufferSlice, message any) (err error) {
	defer func() {
		if recover() != nil { // KubeMQ's generated parsers do not validate all lengths
			err = fmt.Errorf("malformed %T", message)
		}
	}()
	buffer := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buffer.Free()
	if buffer.Len() > 2*maxFields {
		rest := buffer.ReadOnlyData()
		for fieldCount := 0; len(rest) > 0; fieldCount++ {
			_, _, size := protowire.ConsumeField(rest)
			if size < 0 {
				return protowire.ParseError(size)
			} else if fieldCount > maxFields {
				return fmt.Errorf("a batch may contain at most %d messages", maxFields)
			}
			rest = rest[size:]
		}
	}
	return c.Codec.Unmarshal(mem.BufferSlice{buffer}, message)
}

// Marshal passes a *[]byte, which is an encoded message, to gRPC without a copy.
func (c codec) Marshal(message any) (mem.BufferSlice, error) {
	if encoded, ok := message.(*[]byte); ok {
		return mem.BufferSlice{mem.SliceBuffer(*encoded)}, nil
	}
	return c.Codec.Marshal(message)
}
