package storage

import (
	"bytes"
	"encoding/binary"
	"hash/fnv"
	"io"
	"math"
	"slices"
)

// The layout of bbolt's file format 2.
const (
	pageHeaderSize   = 16 // id (8), type (2), element count (2), overflow page count (4)
	elementSize      = 16 // branch: key offset, key size, child page (8); leaf: flags, key offset, key size, value size
	metaSize         = 64 // page size at 8, root page at 16, free list page at 32, page count at 40, transaction id at 48, checksum at 56
	bucketHeaderSize = 16 // root page (8), sequence (8); with root page 0, the page follows inline

	pageTypeBranch    = 0x01
	pageTypeLeaf      = 0x02
	pageTypeMeta      = 0x04
	pageTypeFreeList  = 0x10
	elementFlagBucket = 0x01

	noFreeList   = math.MaxUint64
	maxTreeDepth = 64
)

var hostOrder = binary.NativeEndian

// pageChecker parses the pages of a file with bounds checks, and stops at the first error.
// bbolt does not validate pages: a damaged one can make it crash unrecoverably, loop
// forever, or allocate a page that is in use.
type pageChecker struct {
	file                   io.ReaderAt
	rootPage, freeListPage uint64
	visited                []bool // by page id: found in a tree or in the free list
	err                    error

	verifyChecksums bool // of the values, in addition to the page structure
	valueBuffer     []byte
}

// extent is the byte range of a page with its overflow pages, or of an inline page.
type extent struct {
	offset, size uint64
	prefix       []byte // the bytes that have been read
}

func (c *pageChecker) reportDamage(format string, args ...any) {
	if c.err == nil {
		c.err = newDamageError(format, args...)
	}
}

// newPageChecker checks both meta pages. bbolt would ignore a damaged one, and so lose an acknowledged commit.
func newPageChecker(file io.ReaderAt, fileSize int64) *pageChecker {
	c := &pageChecker{file: file}
	var newest []byte
	for id := range uint64(2) {
		page := c.readBytes(extent{offset: id * pageSize, size: pageSize}, 0, pageHeaderSize+metaSize)
		if c.err != nil {
			return c
		}
		meta, checksum := page[pageHeaderSize:], fnv.New64a()
		checksum.Write(meta[:56])
		if hostOrder.Uint64(page) != id || hostOrder.Uint16(page[8:]) != pageTypeMeta || hostOrder.Uint64(meta[56:]) != checksum.Sum64() {
			c.reportDamage("meta page %d fails its checksum", id)
		}
		if newest == nil || hostOrder.Uint64(meta[48:]) > hostOrder.Uint64(newest[48:]) {
			newest = meta
		}
	}
	pageCount := hostOrder.Uint64(newest[40:])
	if hostOrder.Uint32(newest[8:]) != pageSize || pageCount < 2 {
		c.reportDamage("it is not a data file of this bus")
	} else if pageCount > uint64(fileSize)/pageSize {
		c.reportDamage("it is truncated to %d of %d bytes", fileSize, pageCount*pageSize)
	}
	if c.err == nil {
		c.rootPage, c.freeListPage = hostOrder.Uint64(newest[16:]), hostOrder.Uint64(newest[32:])
		c.visited = make([]bool, pageCount)
		c.markVisited(0, 2)
	}
	return c
}

// readBytes returns size bytes at offset in e. The result is invalid if c.err is set.
func (c *pageChecker) readBytes(e extent, offset, size uint64) []byte {
	switch {
	case c.err != nil:
		return nil
	case offset > e.size || size > e.size-offset:
		c.reportDamage("page %d has an offset out of bounds", e.offset/pageSize)
		return nil
	case offset+size <= uint64(len(e.prefix)):
		return e.prefix[offset : offset+size]
	}
	data := make([]byte, size)
	_, c.err = c.file.ReadAt(data, int64(e.offset+offset))
	return data
}

// markVisited marks count pages from firstID. Each page may be referenced only once.
func (c *pageChecker) markVisited(firstID, count uint64) {
	for id := firstID; id-firstID < count && c.err == nil; id++ {
		if id >= uint64(len(c.visited)) || c.visited[id] {
			c.reportDamage("page %d is out of range or referenced twice", id)
		} else {
			c.visited[id] = true
		}
	}
}

func (c *pageChecker) readPage(id uint64) extent {
	c.markVisited(id, 1)
	e := extent{offset: id * pageSize, size: pageSize}
	e.prefix = c.readBytes(e, 0, pageSize)
	if c.err != nil {
		return e
	}
	if storedID := hostOrder.Uint64(e.prefix); storedID != id {
		c.reportDamage("page %d has the id %d", id, storedID)
	}
	overflowCount := uint64(hostOrder.Uint32(e.prefix[12:]))
	c.markVisited(id+1, overflowCount)
	e.size += overflowCount * pageSize
	return e
}

// checkPages checks the free list and, if complete is true, all other pages.
func (c *pageChecker) checkPages(complete bool) error {
	hasFreeList := c.freeListPage != noFreeList
	if hasFreeList {
		c.checkFreeList()
	}
	if complete || !hasFreeList { // without a free list, bbolt traverses the tree when it opens the file
		c.checkTree(c.readPage(c.rootPage), nil, nil, nil, 0)
	}
	if id := slices.Index(c.visited, false); complete && hasFreeList && id >= 0 {
		c.reportDamage("page %d is neither used nor free", id)
	}
	return c.err
}

func (c *pageChecker) checkFreeList() {
	e := c.readPage(c.freeListPage)
	if c.err != nil {
		return
	}
	offset, count := uint64(pageHeaderSize), uint64(hostOrder.Uint16(e.prefix[10:]))
	if count == math.MaxUint16 { // the actual count is the first element
		count = hostOrder.Uint64(e.prefix[offset:])
		offset += 8
	}
	if hostOrder.Uint16(e.prefix[8:]) != pageTypeFreeList || count > e.size {
		c.reportDamage("page %d is not a free list", c.freeListPage)
	}
	for ids := c.readBytes(e, offset, 8*count); len(ids) > 0; ids = ids[8:] {
		c.markVisited(hostOrder.Uint64(ids), 1)
	}
}

// checkTree checks page e of the named bucket, and its descendants. Its first key must
// equal firstKey and all its keys must be less than limitKey, unless those are nil.
func (c *pageChecker) checkTree(e extent, bucket, firstKey, limitKey []byte, depth int) {
	header := c.readBytes(e, 0, pageHeaderSize)
	if c.err != nil {
		return
	}
	pageType, count := hostOrder.Uint16(header[8:]), uint64(hostOrder.Uint16(header[10:]))
	isBranch := pageType == pageTypeBranch
	if pageType != pageTypeLeaf && !isBranch || count == 0 && (isBranch || firstKey != nil) || depth > maxTreeDepth {
		c.reportDamage("page %d is not a valid branch or leaf", e.offset/pageSize)
	}
	// In descending order, each key is the limitKey of the next element.
	for i := count; i > 0 && c.err == nil; i-- {
		offset := pageHeaderSize + (i-1)*elementSize
		element := c.readBytes(e, offset, elementSize)
		if c.err != nil {
			return
		}
		keyFields := element
		if !isBranch {
			keyFields = element[4:]
		}
		offset += uint64(hostOrder.Uint32(keyFields))
		key := c.readBytes(e, offset, uint64(hostOrder.Uint32(keyFields[4:])))
		if len(key) == 0 || limitKey != nil && bytes.Compare(key, limitKey) >= 0 || i == 1 && firstKey != nil && !bytes.Equal(key, firstKey) {
			c.reportDamage("the keys of page %d are out of order", e.offset/pageSize)
		}
		if isBranch {
			c.checkTree(c.readPage(hostOrder.Uint64(element[8:])), bucket, key, limitKey, depth+1)
		} else {
			c.checkValue(e, bucket, key, element, offset+uint64(len(key)), depth)
		}
		limitKey = key
	}
}

// checkValue checks the value of a leaf element, which is at offset in e and may be a nested bucket.
func (c *pageChecker) checkValue(e extent, bucket, key, element []byte, offset uint64, depth int) {
	flags, size := hostOrder.Uint32(element), uint64(hostOrder.Uint32(element[12:]))
	c.readBytes(e, offset+size, 0) // only a bounds check
	if flags == 0 {
		c.checkChecksums(e, bucket, key, offset, size)
		return
	}
	if flags != elementFlagBucket || size < bucketHeaderSize {
		c.reportDamage("page %d has a malformed value", e.offset/pageSize)
	}
	value := c.readBytes(e, offset, size)
	if c.err != nil {
		return
	}
	root := extent{offset: e.offset + offset + bucketHeaderSize, size: size - bucketHeaderSize, prefix: value[bucketHeaderSize:]}
	if rootID := hostOrder.Uint64(value); rootID != 0 {
		root = c.readPage(rootID)
	}
	c.checkTree(root, key, nil, nil, depth+1)
}

func (c *pageChecker) checkChecksums(e extent, bucket, key []byte, offset, size uint64) {
	if !c.verifyChecksums || c.err != nil {
		return
	}
	c.valueBuffer = slices.Grow(c.valueBuffer[:0], int(size))[:size]
	if offset+size <= uint64(len(e.prefix)) {
		copy(c.valueBuffer, e.prefix[offset:])
	} else {
		_, c.err = c.file.ReadAt(c.valueBuffer, int64(e.offset+offset))
	}
	if !hasValidChecksums(bucket, key, c.valueBuffer) {
		c.reportDamage("a value on page %d fails its checksum", e.offset/pageSize)
	}
}
