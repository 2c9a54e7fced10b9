package grpcapi_test

import (
	"testing"

	pb "github.com/kubemq-io/protobuf/go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/mqttkube/bridge/internal/kubewire"
	"github.com/mqttkube/bridge/mqttkube/backend"
	"github.com/mqttkube/bridge/mqttkube/grpcapi"
	"github.com/mqttkube/bridge/mqttkube/shim"
	"github.com/mqttkube/bridge/mqttkube/topic"
)

func TestGatewayChannelsAreDeniedToSDKClients(t *testing.T) {
	f := newFixture(t, grpcapi.Options{
		PresenceChannel: "presence",
		Authorize:       func(a shim.Access) bool { return a.ClientID == "everything" || a.Pattern == topic.Store },
	})
	gatewayCtx := metadata.AppendToOutgoingContext(f.ctx, kubewire.GatewayHeader, "1")
	for _, event := range []*pb.Event{{Channel: "presence"}, {Channel: backend.RetainChannel, Store: true}} {
		event.ClientID = "everything"
		event.Body = []byte("x")
		_, err := f.SendEvent(f.ctx, event)
		expectEqual(t, "an SDK's publish to "+event.Channel, status.Code(err), codes.PermissionDenied)
		_, err = f.SendEvent(gatewayCtx, event)
		requireNoError(t, err)
		event.ClientID = "store-only"
		_, err = f.SendEvent(gatewayCtx, event)
		expectEqual(t, "a publish without permission for events", status.Code(err), codes.PermissionDenied)
	}

	stream, err := f.SubscribeToEvents(f.ctx, &pb.Subscribe{
		ClientID: "everything", Channel: backend.RetainChannel,
		SubscribeTypeData: pb.Subscribe_EventsStore, EventsStoreTypeData: pb.Subscribe_StartFromFirst,
	})
	requireNoError(t, err)
	_, err = stream.Recv()
	expectEqual(t, "an SDK's subscription to the retained messages", status.Code(err), codes.PermissionDenied)
}
