package storage

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math"
	"math/bits"

	"github.com/mqttkube/bridge/internal/varcodec"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const (
	formatVersion = 1

	// The first byte of the keys of a store channel and of a queue.
	kindStore = 's'
	kindQueue = 'q'

	// neverExpires is the expiry of a queue chunk in which a message has none.
	neverExpires = math.MaxInt64
	// chunkOverhead approximates the stored bytes of a chunk other than its records and channel name.
	chunkOverhead = 64
	// chunkHeaderSize covers the message count, the time, the expiry and their checksum.
	// With its own checksum, a chunk can be deleted without reading its records.
	chunkHeaderSize = 4 + 8 + 8 + crc32.Size
	// indexPrefixSize covers the kind and the sort value, which precede the channel key in an index key.
	indexPrefixSize = 1 + 8
)

var (
	bucketMeta        = []byte("meta")
	bucketChannels    = []byte("heads")
	bucketChunks      = []byte("chunks")
	bucketExpiryIndex = []byte("due")
	bucketSizeIndex   = []byte("sizes")
	allBuckets        = [...][]byte{bucketMeta, bucketChannels, bucketChunks, bucketExpiryIndex, bucketSizeIndex}

	keyVersion     = []byte("version")
	keyStoreBytes  = []byte("store-bytes")
	keyNestedChunk = []byte("chunk")

	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// ChannelKey identifies a store channel or a queue.
type ChannelKey struct {
	kind byte
	name string
}

// NewChannelKey returns the key of a channel. pattern is topic.Store or topic.Queues.
func NewChannelKey(pattern topic.Pattern, name string) ChannelKey {
	if pattern == topic.Store {
		return ChannelKey{kind: kindStore, name: name}
	}
	return ChannelKey{kind: kindQueue, name: name}
}

func parseChannelKey(key []byte) ChannelKey { return ChannelKey{kind: key[0], name: string(key[1:])} }

// IsStore reports whether k is a store channel, and not a queue.
func (k ChannelKey) IsStore() bool { return k.kind == kindStore }

func (k ChannelKey) String() string {
	if k.IsStore() {
		return fmt.Sprintf("store channel %q", k.name)
	}
	return fmt.Sprintf("queue %q", k.name)
}

func (k ChannelKey) appendTo(dst []byte) []byte { return append(append(dst, k.kind), k.name...) }

// encodeChunkKey returns the key of the chunk that ends with lastSequence. A seek
// for the key of any sequence therefore finds the chunk that contains it.
func (k ChannelKey) encodeChunkKey(lastSequence uint64) []byte {
	key := k.appendTo(make([]byte, 0, len(k.name)+10))
	return binary.BigEndian.AppendUint64(append(key, 0), lastSequence)
}

func (k ChannelKey) encodeIndexKey(sortValue uint64) []byte {
	return k.appendTo(binary.BigEndian.AppendUint64([]byte{k.kind}, sortValue))
}

// chunkSize returns the bytes that a chunk with recordBytes of records counts against a limit.
func (k ChannelKey) chunkSize(recordBytes int) int64 {
	return int64(recordBytes + len(k.name) + chunkOverhead)
}

// ChannelMetadata is the stored state of a channel other than its messages.
type ChannelMetadata struct {
	LastSequence uint64
	Bytes        int64    // the sum of chunkSize over the remaining chunks
	Deleted      RangeSet // acknowledged, purged, expired or evicted
	lastTime     int64    // of the message at LastSequence
	expiresAt    int64    // of the oldest chunk, or 0 if there is none
}

func (m *ChannelMetadata) encode(key []byte) []byte {
	value := varcodec.AppendUints(make([]byte, 0, 48), m.LastSequence, uint64(m.lastTime), uint64(m.Bytes), uint64(m.expiresAt))
	var previous uint64
	for _, r := range m.Deleted {
		value = varcodec.AppendUints(value, r.First-previous, r.Last-r.First)
		previous = r.Last
	}
	return appendChecksum(key, value, 0)
}

func parseMetadata(key, value []byte) (ChannelMetadata, error) {
	body, ok := verifyChecksum(key, value)
	r := varcodec.Reader{Remaining: body, Failed: !ok}
	m := ChannelMetadata{
		LastSequence: r.ReadUint(), lastTime: int64(r.ReadUint()),
		Bytes: int64(r.ReadUint()), expiresAt: int64(r.ReadUint()),
	}
	for previous := uint64(0); len(r.Remaining) > 0 && !r.Failed; {
		first := previous + r.ReadUint()
		last := first + r.ReadUint()
		r.Failed = r.Failed || first <= previous || last < first || last > m.LastSequence
		m.Deleted = append(m.Deleted, Range{First: first, Last: last})
		previous = last
	}
	if r.Failed {
		return ChannelMetadata{}, newDamageError("the metadata of channel %q fails its checksum", key)
	}
	return m, nil
}

// expiryIndexKey returns the key of the channel in the expiry index, or nil if it has none.
func (m *ChannelMetadata) expiryIndexKey(channel ChannelKey) []byte {
	if m.expiresAt == 0 || m.expiresAt == neverExpires {
		return nil
	}
	return channel.encodeIndexKey(uint64(m.expiresAt))
}

// sizeIndexKey returns the key of the channel in the size index, or nil if it is a queue or empty.
func (m *ChannelMetadata) sizeIndexKey(channel ChannelKey) []byte {
	if !channel.IsStore() || m.Bytes == 0 {
		return nil
	}
	return channel.encodeIndexKey(m.sizeClass())
}

// sizeClass returns Bytes rounded down to three significant bits, so that the size index rarely changes.
func (m *ChannelMetadata) sizeClass() uint64 {
	shift := max(bits.Len64(uint64(m.Bytes))-3, 0)
	return uint64(m.Bytes) >> shift << shift
}

// chunk is one value of bucketChunks: consecutive messages of one channel from one commit.
type chunk struct {
	Range
	time int64 // Unix nanoseconds, as are all stored times
	// expiresAt is the latest expiry of the messages of a queue chunk. In a store chunk
	// it equals time, and Options.StoreAge is applied when it is compared.
	expiresAt int64
	key       []byte
	body      []byte // the records and their checksum
}

// encode writes the header into the first chunkHeaderSize bytes of value, and
// appends the checksum of the records that follow them.
func (c *chunk) encode(key, value []byte) []byte {
	header := binary.BigEndian.AppendUint32(value[:0], uint32(c.Len()))
	header = binary.BigEndian.AppendUint64(header, uint64(c.time))
	header = binary.BigEndian.AppendUint64(header, uint64(c.expiresAt))
	appendChecksum(key, header, 0)
	return appendChecksum(key, value, chunkHeaderSize)
}

// parseChunk verifies and decodes only the header. verifyRecords verifies the rest.
func parseChunk(key, value []byte) (chunk, error) {
	header, ok := verifyChecksum(key, value[:min(chunkHeaderSize, len(value))])
	if !ok || len(key) < 8 || len(value) < chunkHeaderSize+crc32.Size {
		return chunk{}, newDamageError("the header of chunk %q fails its checksum", key)
	}
	last, count := binary.BigEndian.Uint64(key[len(key)-8:]), uint64(binary.BigEndian.Uint32(header))
	if count == 0 || count > last {
		return chunk{}, newDamageError("chunk %q has the invalid message count %d", key, count)
	}
	return chunk{
		First: last - count + 1, Last: last,
		time:      int64(binary.BigEndian.Uint64(header[4:])),
		expiresAt: int64(binary.BigEndian.Uint64(header[12:])),
		key:       key,
		body:      value[chunkHeaderSize:],
	}, nil
}

func (c *chunk) verifyRecords() (records []byte, err error) {
	records, ok := verifyChecksum(c.key, c.body)
	if !ok {
		return nil, newDamageError("the messages of chunk %q fail their checksum", c.key)
	}
	return records, nil
}

func (c *chunk) size(channel ChannelKey) int64 { return channel.chunkSize(len(c.body) - crc32.Size) }

// appendChecksum appends the checksum of key and value[start:] to value.
func appendChecksum(key, value []byte, start int) []byte {
	return binary.BigEndian.AppendUint32(value, computeChecksum(key, value[start:]))
}

// verifyChecksum returns value without its trailing checksum, if that is correct.
func verifyChecksum(key, value []byte) (body []byte, ok bool) {
	end := len(value) - crc32.Size
	if end < 0 || binary.BigEndian.Uint32(value[end:]) != computeChecksum(key, value[:end]) {
		return nil, false
	}
	return value[:end], true
}

func computeChecksum(key, body []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, body)
}
