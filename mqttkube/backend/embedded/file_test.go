package embedded_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	bolt "go.etcd.io/bbolt"

	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/backend/embedded"
	"github.com/mqttkube/bridge/mqttkube/props"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

const goldenPath = "testdata/format1.db.gz"

var (
	writeGolden = flag.Bool("write-golden", false, "write "+goldenPath+"; only a new format version needs this")
	// goldenTime is the start time of a synctest bubble, and therefore the time of the sample messages.
	goldenTime      = time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)
	noExpiryOptions = embedded.Options{StoreAge: 200 * 365 * 24 * time.Hour, Logger: discardLogger}
)

func makeSampleMessages() []backend.Message {
	messages := []backend.Message{
		{Topic: "a/b", Sender: "device", QoS: 2, Retain: true, Properties: props.Block{}.AppendUser("k", "v"), Payload: []byte("one")},
		{Expires: time.Unix(7_000_000_000, 5)},
		{Payload: []byte("three"), Native: &backend.Native{ID: "id", Metadata: "\xff", Tags: map[string]string{"": "empty"}}},
		{Payload: bytes.Repeat([]byte("large"), 1000)},
	}
	for i := range messages {
		messages[i].Channel, messages[i].Sequence, messages[i].Time = "a.b", uint64(i+1), goldenTime
	}
	return messages
}

// makeSampleFile returns a data file with the sample messages in a store channel and in
// a queue, where the second message is acknowledged.
func makeSampleFile(t *testing.T) (file []byte) {
	synctest.Test(t, func(t *testing.T) {
		bus := newInMemoryBus(t, noExpiryOptions)
		for _, pattern := range []topic.Pattern{topic.Store, topic.Queues} {
			publishMessages(t, bus, pattern, makeSampleMessages()[:3])
			publishMessages(t, bus, pattern, makeSampleMessages()[3:])
		}
		consumer := newConsumer(t, bus, "a.b")
		ackJobs(t, consumer, receiveJobs(t, consumer, 2)[1:])
		file = backUpBus(t, bus)
	})
	return file
}

func checkSample(t testingT, bus *embedded.Bus) {
	t.Helper()
	expected, actual := makeSampleMessages(), replayStore(t, bus, "a.b", 4)
	for _, job := range receiveJobs(t, newConsumer(t, bus, "a.b"), 3) {
		actual = append(actual, job.Message)
	}
	expected = append(expected, expected[0], expected[2], expected[3])
	requireEqual(t, "difference", cmp.Diff(expected, actual, cmp.Comparer(bytes.Equal)), "")
}

func readGoldenFile(t testingT) []byte {
	t.Helper()
	compressed, err := os.ReadFile(goldenPath)
	requireNoError(t, err)
	r, err := gzip.NewReader(bytes.NewReader(compressed))
	requireNoError(t, err)
	file, err := io.ReadAll(r)
	requireNoError(t, err)
	return file
}

func backUpBus(t testingT, bus *embedded.Bus) []byte {
	t.Helper()
	var file bytes.Buffer
	requireNoError(t, bus.Backup(&file))
	return file.Bytes()
}

func writeDataFile(t testingT, directory string, file []byte) (path string) {
	t.Helper()
	path = filepath.Join(directory, "bus.db")
	requireNoError(t, os.WriteFile(path, file, 0o600))
	return path
}

// openDataFile opens a bus on file, and checks that Open does not modify a file that it rejects.
func openDataFile(t testingT, directory string, file []byte) (*embedded.Bus, error) {
	t.Helper()
	path := writeDataFile(t, directory, file)
	bus, err := embedded.Open(directory, noExpiryOptions)
	if err != nil {
		requireFileContent(t, path, file)
	}
	return bus, err
}

func requireFileContent(t testingT, path string, expected []byte) {
	t.Helper()
	actual, err := os.ReadFile(path)
	requireNoError(t, err)
	requireEqual(t, "the file is unmodified", bytes.Equal(actual, expected), true)
}

// readAllValues returns every value in a data file, by the path of its buckets and key.
func readAllValues(t *testing.T, file []byte) map[string]string {
	db, err := bolt.Open(writeDataFile(t, t.TempDir(), file), 0, nil)
	requireNoError(t, err)
	values := map[string]string{}
	var readBucket func(path []byte, bucket *bolt.Bucket) error
	readBucket = func(path []byte, bucket *bolt.Bucket) error {
		return bucket.ForEach(func(key, value []byte) error {
			keyPath := fmt.Appendf(nil, "%s/%q", path, key)
			if nested := bucket.Bucket(key); nested != nil {
				return readBucket(keyPath, nested)
			}
			values[string(keyPath)] = string(value)
			return nil
		})
	}
	requireNoError(t, db.View(func(tx *bolt.Tx) error { return tx.ForEach(readBucket) }), db.Close())
	return values
}

func TestFormat1(t *testing.T) {
	generated := makeSampleFile(t)
	if *writeGolden {
		var compressed bytes.Buffer
		w := gzip.NewWriter(&compressed)
		_, err := w.Write(generated)
		requireNoError(t, err, w.Close(), os.WriteFile(goldenPath, compressed.Bytes(), 0o644))
	}
	requireEqual(t, "difference in keys and values", cmp.Diff(readAllValues(t, readGoldenFile(t)), readAllValues(t, generated)), "")
	for _, file := range [][]byte{readGoldenFile(t), generated} {
		directory := t.TempDir()
		writeDataFile(t, directory, file)
		bus := openBus(t, directory, noExpiryOptions)
		checkSample(t, bus)
		next := makeSampleMessages()[:1]
		publishMessages(t, bus, topic.Queues, next)
		requireEqual(t, "next sequence", next[0].Sequence, 5)
	}
}

func TestNewerFileIsRejected(t *testing.T) {
	directory := t.TempDir()
	path := writeDataFile(t, directory, readGoldenFile(t))
	db, err := bolt.Open(path, 0, nil)
	requireNoError(t, err)
	version := binary.BigEndian.AppendUint32([]byte{2}, crc32.Checksum([]byte("version\x02"), crc32.MakeTable(crc32.Castagnoli)))
	requireNoError(t, db.Update(func(tx *bolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("version"), version) }), db.Close())
	file, err := os.ReadFile(path)
	requireNoError(t, err)
	_, err = openDataFile(t, directory, file)
	requireErrorIs(t, err, embedded.ErrVersion)
	requireEqual(t, "the error names the format", strings.Contains(err.Error(), "format 2"), true)
}

func TestMalformedFileIsRejected(t *testing.T) {
	directory, original := t.TempDir(), readGoldenFile(t)
	randomBytes := make([]byte, len(original))
	_, _ = rand.NewChaCha8([32]byte{}).Read(randomBytes)
	foreignPath := filepath.Join(directory, "foreign")
	db, err := bolt.Open(foreignPath, 0o600, nil)
	requireNoError(t, err, db.Close())
	foreignFile, err := os.ReadFile(foreignPath)
	requireNoError(t, err)
	onlyMetaPages := append(original[:8192:8192], randomBytes[8192:]...)
	files := [][]byte{randomBytes, foreignFile, []byte("text"), make([]byte, len(original)), onlyMetaPages}
	for size := 0; size < len(original); size += 2048 {
		files = append(files, original[:size])
	}
	for _, file := range files {
		_, err := openDataFile(t, directory, file)
		requireErrorIs(t, err, embedded.ErrDamaged)
	}
}

// checkFlippedByte checks that a file with one corrupted byte is either rejected or fully usable.
func checkFlippedByte(t testingT, directory string, original []byte, index int, mask byte) (rejected bool) {
	file := bytes.Clone(original)
	file[index] ^= mask
	bus, err := openDataFile(t, directory, file)
	if err != nil {
		requireErrorIs(t, err, embedded.ErrDamaged)
		return true
	}
	defer bus.Close()
	checkSample(t, bus)
	publishMessages(t, bus, topic.Queues, makeSampleMessages())
	return false
}

func TestFlippedByteIsRejectedOrHarmless(t *testing.T) {
	directory, original, rejectedCount := t.TempDir(), readGoldenFile(t), 0
	for index, value := range original {
		// Every byte of the page headers, and a sample of the page elements and of the foreignFile nonzero bytes.
		if offset := index % 4096; offset < 16 || offset < 128 && index%5 == 0 || value != 0 && index%23 == 0 {
			if checkFlippedByte(t, directory, original, index, 1<<(index%8)) {
				rejectedCount++
			}
		}
	}
	requireEqual(t, "more than 300 files are rejected", rejectedCount > 300, true)
}

func FuzzFile(f *testing.F) {
	directory, original := f.TempDir(), readGoldenFile(f)
	f.Add(uint8(3), uint16(12), byte(0xff))
	f.Fuzz(func(t *testing.T, page uint8, offset uint16, mask byte) {
		checkFlippedByte(t, directory, original, (int(page)*4096+int(offset)%4096)%len(original), mask)
	})
}

// The integrity check of a large file may end after Open has returned.
func TestDamageToALargeFileIsFoundBeforeAnyWrite(t *testing.T) {
	bus := newInMemoryBus(t, embedded.Options{})
	publishMessages(t, bus, topic.Queues, makeNumberedMessages("filler", 1, 34, 1<<20))
	publishMessages(t, bus, topic.Queues, []backend.Message{{Channel: "q", Payload: []byte("pay 100")}})
	directory, original := t.TempDir(), backUpBus(t, bus)
	flipped, zeroed := bytes.Clone(original), bytes.Clone(original)
	flipped[len(original)/2] ^= 1
	clear(zeroed[4<<20 : 8<<20])
	for _, file := range [][]byte{bytes.ReplaceAll(original, []byte("pay 100"), []byte("pay 900")), flipped, zeroed} {
		path := writeDataFile(t, directory, file)
		bus, err := embedded.Open(directory, noExpiryOptions)
		if err == nil {
			requireErrorIs(t, errors.Join(bus.Publish(t.Context(), topic.Store, makeSampleMessages())...), embedded.ErrDamaged)
			err = bus.Close()
		}
		requireErrorIs(t, err, embedded.ErrDamaged)
		requireFileContent(t, path, file)
	}
	writeDataFile(t, directory, original)
	publishMessages(t, openBus(t, directory, noExpiryOptions), topic.Store, makeSampleMessages())
}

// corruptOpenFile publishes a queue message, corrupts it in the data file of the running
// bus, and reads it, which causes a storage fault. It returns the corrupted content.
func corruptOpenFile(t *testing.T, bus *embedded.Bus, path string) []byte {
	t.Helper()
	publishMessages(t, bus, topic.Queues, []backend.Message{{Channel: "q", Payload: []byte("pay 100")}})
	content, err := os.ReadFile(path)
	requireNoError(t, err)
	content = bytes.ReplaceAll(content, []byte("pay 100"), []byte("pay 900"))
	file, err := os.OpenFile(path, os.O_WRONLY, 0) // without truncation, because the bus has the file mapped
	requireNoError(t, err)
	_, err = file.Write(content)
	requireNoError(t, err, file.Close())
	_, err = newConsumer(t, bus, "q").Receive(t.Context(), 1)
	requireErrorIs(t, err, embedded.ErrDamaged)
	return content
}

func TestDamageFoundAfterOpenStopsStorage(t *testing.T) {
	directory := t.TempDir()
	bus, path := openBus(t, directory, embedded.Options{}), filepath.Join(directory, "bus.db")
	content := corruptOpenFile(t, bus, path)
	requireErrorIs(t, bus.Ready(), embedded.ErrDamaged)
	requireErrorIs(t, errors.Join(bus.Publish(t.Context(), topic.Store, makeSampleMessages())...), embedded.ErrDamaged)
	publishMessages(t, bus, topic.Events, makeSampleMessages())
	requireErrorIs(t, bus.Close(), embedded.ErrDamaged)
	requireFileContent(t, path, content)
}

func TestFileTruncatedWhileOpen(t *testing.T) {
	directory := t.TempDir()
	bus := openBus(t, directory, embedded.Options{})
	publishMessages(t, bus, topic.Queues, makeSampleMessages())
	consumer := newConsumer(t, bus, "a.b")
	if err := os.Truncate(filepath.Join(directory, "bus.db"), 8192); err != nil {
		t.Skip("the operating system cannot truncate a mapped file:", err)
	}
	_, err := consumer.Receive(t.Context(), 1)
	requireErrorIs(t, err, embedded.ErrDamaged)
}

func TestDataDirectoryIsARegularFile(t *testing.T) {
	path := writeDataFile(t, t.TempDir(), nil)
	_, err := embedded.Open(path, embedded.Options{})
	requireEqual(t, "the error names the path", strings.Contains(fmt.Sprint(err), path), true)
}
